//! Every package of a finished release, as a user would install it, and under every fault.
//!
//! The release must have all three targets. It is in `KILN_RELEASE`, or else where .ci/run leaves it.

mod files;
mod linux;
mod machine;
mod scenarios;
mod windows;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use machine::Machine;

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn release() -> PathBuf {
    crate::repository().join(env::var_os("KILN_RELEASE").unwrap_or("target/other-targets".into()))
}

/// One way to install Kiln into the home folder of a machine.
trait Installer: Sync {
    /// The system calls at which `upgrade` is killed, where strace's line about the call has one of the texts.
    const STEPS: (&str, &[&str]);

    const REFUSES_A_SECOND: bool = false;

    /// The name of a version's package.
    fn name(&self, machine: &Machine, version: &str) -> String;

    /// Makes `package`, of a version whose unpacked archive is `files`.
    fn pack(&self, machine: &Machine, version: &str, files: &Path, package: &Path);

    fn install(&self, machine: &Machine, package: &Path) -> Command;

    /// The process of `install` that changes what is installed.
    fn upgrade(&self, machine: &Machine, package: &Path) -> Command {
        self.install(machine, package)
    }

    fn roll_back(&self, machine: &Machine, _version: &str, package: &Path) -> Command {
        self.install(machine, package)
    }

    fn uninstall(&self, machine: &Machine) -> Command;

    /// The installed program.
    fn kiln(&self, machine: &Machine) -> Command;

    /// What an installer may change outside the home folder.
    fn settings(&self, _machine: &Machine) -> String {
        String::new()
    }
}
