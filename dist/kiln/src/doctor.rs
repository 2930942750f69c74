//! `kiln doctor`: what each device of this machine gets, and why, and where a model would go.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kiln_loader::{Install, Loader, Notice};

use crate::{console, model};

#[derive(clap::Args)]
pub struct Doctor {
    /// Also show where this model would go, and the memory that it would take
    #[arg(value_name = "MODEL")]
    model: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: model::Engine,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        // The report holds all else.
        let progress = |notice| {
            if let Notice::Waiting { .. } = notice {
                console::note(notice);
            }
        };
        let loader = Loader::start(&Install::of_this_program()?, self.engine.options(), progress)?;
        let report = match &self.model {
            Some(name) => loader.examine_for(&model::path(name)?)?,
            None => loader.examine()?,
        };
        console::print(&if self.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() })?;
        ensure!(report.is_usable(), "no variant works on this machine");
        Ok(())
    }
}
