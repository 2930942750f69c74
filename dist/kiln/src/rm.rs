//! `kiln rm`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kiln_store::{Removal, size};

use crate::{console, model};

#[derive(clap::Args)]
pub struct Rm {
    /// Models that Kiln pulled, by the names that `kiln list` shows
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
}

impl Rm {
    pub fn run(self) -> Result<()> {
        let store = model::store();
        self.models.iter().try_for_each(|name| {
            let remove = || {
                ensure!(!Path::new(name).exists(), "it is a path, and Kiln removes only what it pulled");
                store.remove(name)
            };
            let Removal { name, freed_bytes, left_some } = remove().with_context(|| format!("cannot remove {name}"))?;
            let rest = if left_some { "; the files that Kiln did not pull are still there" } else { "" };
            console::note(format_args!("removed {name}, which frees {}{rest}", size(freed_bytes)));
            Ok(())
        })
    }
}
