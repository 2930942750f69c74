//! `kiln doctor`: what each device of this machine gets, and why.

use anyhow::{Result, ensure};
use kiln_loader::{Install, Loader, Notice, Options};

use crate::console;

#[derive(clap::Args)]
pub struct Doctor {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Try only this variant
    #[arg(long, value_name = "ID", env = "KILN_VARIANT")]
    variant: Option<String>,
}

impl Doctor {
    pub fn run(self) -> Result<()> {
        // The report holds all else.
        let progress = |notice| {
            if let Notice::Waiting { .. } = notice {
                console::note(notice);
            }
        };
        let options = Options { variant: self.variant.filter(|id| !id.is_empty()), ..Options::default() };
        let report = Loader::start(&Install::of_this_program()?, options, progress)?.examine()?;
        console::print(&if self.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() })?;
        ensure!(report.is_usable(), "no variant works on this machine");
        Ok(())
    }
}
