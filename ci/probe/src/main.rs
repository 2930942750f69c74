//! The half of `cargo xtask probe` that needs the simulator. The builder compiles; this program runs and judges.
//!
//! `kiln-probe LAUNCH` checks a launch file and prints its source's path. `kiln-probe LAUNCH BUILDS` reads a JSON list
//! of builds, and prints a verdict for each.

mod element;
mod judge;
mod launch;
mod run;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Result, bail};

use launch::LaunchFile;

fn main() -> ExitCode {
    match answer(&Vec::from_iter(env::args_os().skip(1).map(PathBuf::from))) {
        Ok(json) => println!("{json}"),
        Err(error) => {
            eprintln!("{error:#}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn answer(arguments: &[PathBuf]) -> Result<String> {
    Ok(match arguments {
        [launch] => serde_json::to_string(&LaunchFile::read(launch)?.source)?,
        [launch, builds] => {
            let builds: Vec<run::Build> = serde_json::from_slice(&fs::read(builds)?)?;
            serde_json::to_string(&judge::judge(&LaunchFile::read(launch)?, &builds)?)?
        }
        _ => bail!("this program is run by `cargo xtask probe`"),
    })
}
