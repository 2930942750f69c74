//! `cargo xtask simulate`: runs a command on a pretend machine.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::cache::key;
use crate::matrix::Matrix;
use crate::platform::Toolchain;
use crate::platform::emulator::{Emulator, StandIn};
use crate::target::Target;
use crate::workshop::Workshop;

#[derive(clap::Args)]
pub struct Simulate {
    /// A profile, such as those in ci/machines
    #[arg(value_name = "MACHINE.toml")]
    machine: PathBuf,
    /// Ready Wine or QEMU for this platform's programs, which the command starts behind $KILN_RUNNER
    #[arg(long)]
    target: Option<Target>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Simulate {
    /// Becomes the command, so that its signals and its exit status are the caller's.
    pub fn run(self) -> Result<()> {
        let machine = kiln_machines::Machine::read(&self.machine)?;
        let (workshop, target) = (Workshop::open()?, self.target.map_or_else(Target::host, Ok)?);
        let matrix = Matrix::read(&workshop.root.join("variants.toml"))?;
        let toolchain = Toolchain::find(&workshop, &matrix.channel, target)?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        if !target.is_host() {
            toolchain.provide()?;
        }
        if let Some(emulator) = Emulator::provide(&toolchain)? {
            command.env("KILN_RUNNER", emulator.program).envs(emulator.environment);
        }

        let driver = machine.driver.map(|driver| (driver.version, driver.cuda.to_string()));
        let folder = workshop.output.join("drivers").join(&key((target, &driver))[..12]);
        fs::create_dir_all(&folder)?;
        let stand_in = driver.map(|_| StandIn::build(&toolchain)).transpose()?;
        let (library, environment) =
            stand_in.map(|stand_in| (stand_in.library, stand_in.environment)).unwrap_or_default();
        command.envs(environment).envs(kiln_machines::stage_as(
            &self.machine,
            &library,
            &folder.join(target.driver()),
        )?);
        if env::var_os("KILN_SIM_PTX").is_none() {
            command.env("KILN_SIM_PTX", workshop.cache.ptx_folder());
        }
        Err(command.exec()).with_context(|| format!("cannot run {}", self.command[0].display()))
    }
}
