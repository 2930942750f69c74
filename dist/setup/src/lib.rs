//! `kiln setup`: what install.ps1 and setup.exe leave to the program once they have verified and unpacked it.
//!
//! A version is copied to a folder of its own and tried there. One rename of the list of kept versions then switches
//! to it, so whatever stops an upgrade leaves the old version or the new one. No folder is ever renamed and no file of
//! a version is ever replaced, since Windows refuses both while a program or a virus scanner has a file open.

#![cfg(windows)]

mod files;
mod install;
mod prefix;
mod registry;
mod turn;
mod uninstall;

use std::path::PathBuf;

use anyhow::Result;

use prefix::Prefix;
use turn::Turn;

#[derive(clap::Subcommand)]
pub enum Setup {
    /// Install the version that this program is part of
    Install {
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
        /// Install this uninstaller too, and list Kiln among the user's apps
        #[arg(long, value_name = "FILE")]
        uninstaller: Option<PathBuf>,
    },
    /// Remove all that was installed. This program must be a copy that lies elsewhere
    Uninstall {
        #[arg(long, value_name = "DIR")]
        prefix: PathBuf,
    },
}

impl Setup {
    pub fn run(self) -> Result<()> {
        let _turn = Turn::take()?;
        match self {
            Self::Install { prefix, uninstaller } => install::install(&Prefix::at(&prefix)?, uninstaller.as_deref()),
            Self::Uninstall { prefix } => uninstall::uninstall(&Prefix::at(&prefix)?),
        }
    }
}
