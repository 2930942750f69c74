//! `cargo xtask simulate`: runs a command on a pretend machine.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::cache::key;
use crate::cargo;
use crate::workshop::Workshop;

#[derive(clap::Args)]
pub struct Simulate {
    /// A profile, such as those in ci/machines
    #[arg(value_name = "MACHINE.toml")]
    machine: PathBuf,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Simulate {
    /// Becomes the command, so that its signals and its exit status are the caller's.
    pub fn run(self) -> Result<()> {
        let machine = kiln_machines::Machine::read(&self.machine)?;
        let workshop = Workshop::open()?;
        let simulator = cargo::simulator(&workshop)?;
        let driver = machine.driver.map(|driver| (driver.version, driver.cuda.to_string()));
        let folder = workshop.output.join("drivers").join(&key(driver)[..12]);
        fs::create_dir_all(&folder)?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(kiln_machines::stage(&self.machine, &simulator.path, &folder)?);
        if env::var_os("KILN_SIM_PTX").is_none() {
            command.env("KILN_SIM_PTX", workshop.cache.ptx_folder());
        }
        Err(command.exec()).with_context(|| format!("cannot run {}", self.command[0].display()))
    }
}
