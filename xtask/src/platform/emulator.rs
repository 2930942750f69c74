//! Runs another target's programs here, under Wine or QEMU, and gives them a simulated driver.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use object::Object;

use super::Toolchain;
use crate::cache::{Blob, key, read};
use crate::cargo;
use crate::download::make_once;
use crate::target::Target;
use crate::workshop::{Compiler, Workshop, command, run};

pub type Environment = Vec<(&'static str, OsString)>;

const SOURCES: &str = "ci/emulation";

pub struct Emulator {
    pub target: Target,
    /// With its version.
    pub name: String,
    /// What goes before a program on its command line. It is on the `PATH` of `environment`.
    pub program: &'static str,
    pub environment: Environment,
}

/// The library that a target's programs load in place of NVIDIA's driver.
pub struct StandIn {
    pub library: PathBuf,
    /// Stands for it in cache keys.
    pub identity: String,
    pub environment: Environment,
}

impl Emulator {
    /// None for the host's own programs. This waits for a job, so no job may call it.
    pub fn provide(toolchain: &Toolchain) -> Result<Option<Self>> {
        match toolchain.target {
            Target::LinuxX86_64 => Ok(None),
            Target::WindowsX86_64 => Self::wine(toolchain).map(Some),
            Target::LinuxAarch64 => Self::qemu(toolchain).map(Some),
        }
    }

    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(self.program);
        command.arg(program).envs(self.environment.clone());
        command
    }

    fn wine(toolchain: &Toolchain) -> Result<Self> {
        let workshop = toolchain.workshop;
        let quiet = [("WINEDEBUG", "-all"), ("WINEDLLOVERRIDES", "mscoree,mshtml,winemenubuilder.exe=")];
        let banner = run(Command::new("wine").arg("--version").envs(quiet))
            .context("running windows-x86_64 needs Wine: install wine and wine64 (Debian, Ubuntu)")?;
        let version = banner.split_whitespace().next().unwrap_or_default().trim_start_matches("wine-");
        let missing = compile(workshop, &toolchain.c, "bcryptprimitives.c", &toolchain.link_flags())?;

        let folder = workshop.cache.toolkits_folder().join(format!("wine-{}", &key((&banner, &missing))[..12]));
        make_once(workshop, &folder, |folder| {
            eprintln!("setting up Wine {version}");
            workshop.cache.export(&missing, &folder.join("missing/bcryptprimitives.dll"))?;
            let boot = command!(folder, "wine wineboot --init");
            [boot, command!(folder, "wineserver --wait")]
                .iter_mut()
                .try_for_each(|step| run(step.envs(quiet).env("WINEPREFIX", folder.join("prefix"))).map(drop))
        })?;
        let mut environment = Environment::from(quiet.map(|(name, value)| (name, value.into())));
        environment.push(("WINEPREFIX", folder.join("prefix").into()));
        environment.push(("WINEPATH", format!("Z:{}/missing", folder.display()).into()));
        // Wine reads the names of files in the locale's encoding.
        environment.push(("LC_ALL", "C.UTF-8".into()));
        Ok(Self { target: toolchain.target, name: format!("Wine {version}"), program: "wine", environment })
    }

    fn qemu(toolchain: &Toolchain) -> Result<Self> {
        let program = "qemu-execve-aarch64";
        let qemu = toolchain.supply("qemu-aarch64").expect("supplies.toml has it");
        let programs = qemu.provide(toolchain.workshop)?.join("bin");
        let banner = run(Command::new(programs.join(program)).arg("--version"))?;
        let inherited = env::var_os("PATH").unwrap_or_default();
        let environment = vec![
            ("PATH", env::join_paths([programs].into_iter().chain(env::split_paths(&inherited)))?),
            ("QEMU_LD_PREFIX", toolchain.sysroot().expect("Linux has one").into()),
            ("QEMU_CPU", "neoverse-n1".into()),
            // A child would leave the emulator.
            ("KILN_WORKER_PREFIX", program.into()),
        ];
        let name = format!("QEMU {}", banner.split_whitespace().nth(2).unwrap_or_default());
        Ok(Self { target: toolchain.target, name, program, environment })
    }
}

impl StandIn {
    pub fn build(toolchain: &Toolchain) -> Result<Self> {
        let (workshop, simulator) = (toolchain.workshop, cargo::simulator(toolchain)?);
        if toolchain.target != Target::LinuxAarch64 {
            return Ok(Self { library: simulator.path, identity: simulator.sha256, environment: Vec::new() });
        }
        // An emulated simulator would be too slow, so the host's is reached as ci/emulation/relay.h describes.
        let library = read(&simulator.path)?;
        let exports = object::File::parse(&*library)?.exports()?;
        let relays = exports.iter().map(|export| format!("RELAY({})", String::from_utf8_lossy(export.name())));
        let functions = format!("-DFUNCTIONS={}", relays.collect::<String>());
        let flags = [toolchain.header_flags(), toolchain.link_flags(), vec![functions]].concat();
        let driver = compile(workshop, &toolchain.c, "relay_driver.c", &flags)?;
        let plugin = compile(workshop, &workshop.c, "relay_plugin.c", &["-ldl".into()])?;
        let option = format!("file={}", workshop.cache.path(&plugin).display()).replace(',', ",,");
        Ok(Self {
            library: workshop.cache.path(&driver),
            identity: key((&simulator.sha256, driver, plugin)),
            environment: vec![("QEMU_PLUGIN", option.into()), ("KILN_SIM_LIBRARY", simulator.path.into())],
        })
    }
}

/// Makes a shared library of one file of `SOURCES`.
fn compile(workshop: &Workshop, compiler: &Compiler, source: &str, flags: &[String]) -> Result<Blob> {
    let (cache, folder) = (&workshop.cache, workshop.root.join(SOURCES));
    let texts = [source, "relay.h"].map(|name| fs::read_to_string(folder.join(name)).ok());
    cache.step(&key((&compiler.version, texts, flags)), || {
        let (compiler, source, scratch) = (&compiler.path, folder.join(source), cache.scratch()?);
        run(&mut command!(
            scratch.path(),
            "{compiler} -shared -fPIC -O2 -Wall -Werror {source} {flags...} -o made.out"
        ))?;
        cache.store(&read(&scratch.path().join("made.out"))?)
    })
}
