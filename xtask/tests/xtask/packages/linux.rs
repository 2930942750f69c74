//! install.sh and the .deb, natively and under QEMU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::scenarios::Trial;
use super::{Installer, Machine, VERSION, release};
use crate::passes;

struct Script;

fn prefix(machine: &Machine) -> PathBuf {
    machine.home.join(".local")
}

impl Script {
    /// Piped, as from curl.
    fn run(machine: &Machine) -> Command {
        let mut command = machine.command("sh");
        command.args(["-c", r#"exec sh -s -- "$@" <"$0""#]).arg(release().join("install.sh"));
        command.env("HOME", &machine.home).env("TMPDIR", "/nowhere");
        command
    }
}

impl Installer for Script {
    /// The shell starts a tool for each change.
    const STEPS: (&str, &[&str]) = ("vfork,clone,clone3", &["("]);

    fn name(&self, machine: &Machine, version: &str) -> String {
        format!("kiln-{version}-{}.tar.gz", machine.target)
    }

    fn pack(&self, machine: &Machine, _version: &str, files: &Path, package: &Path) {
        machine.shell(r#"tar -C "${1%/*}" -c "${1##*/}" | gzip -1 >"$2""#, &[files, package]);
    }

    fn install(&self, machine: &Machine, package: &Path) -> Command {
        let mut command = Self::run(machine);
        command.arg("--from").arg(package.parent().unwrap());
        command
    }

    fn roll_back(&self, machine: &Machine, version: &str, _package: &Path) -> Command {
        let mut command = Self::run(machine);
        command.args(["--version", version]);
        command
    }

    fn uninstall(&self, machine: &Machine) -> Command {
        let mut command = Self::run(machine);
        command.arg("--uninstall");
        command
    }

    fn kiln(&self, machine: &Machine) -> Command {
        machine.command(prefix(machine).join("bin/kiln"))
    }
}

/// The home folder is the root of a system that has only libc6.
struct Deb {
    architecture: &'static str,
}

impl Deb {
    fn new(machine: &Machine, architecture: &'static str) -> Self {
        let libc = format!(
            "Package: libc6\nStatus: install ok installed\nVersion: 2.17\nArchitecture: {architecture}\n\
             Maintainer: none\nDescription: stand-in\n"
        );
        machine.shell(
            r#"mkdir -p "$1/info" "$1/updates"; : >"$1/info/libc6.list""#,
            &[&machine.home.join("var/lib/dpkg")],
        );
        fs::write(machine.home.join("var/lib/dpkg/status"), libc).unwrap();
        Self { architecture }
    }

    fn dpkg(machine: &Machine) -> Command {
        let mut command = machine.command("dpkg");
        command.arg("--root").arg(&machine.home);
        command.args(["--force-script-chrootless,architecture,bad-path", "--path-include=*", "--log=/dev/null"]);
        command
    }
}

impl Installer for Deb {
    const STEPS: (&str, &[&str]) = ("rename,link,symlink,unlink", &["usr/"]);
    const REFUSES_A_SECOND: bool = true;

    fn name(&self, _machine: &Machine, version: &str) -> String {
        format!("kiln_{version}_{}.deb", self.architecture)
    }

    fn pack(&self, machine: &Machine, version: &str, files: &Path, package: &Path) {
        let repack = format!(
            r#"dpkg-deb --raw-extract "$1" "$3.files"; cd "$3.files"
            sed -i 's/^Version:.*/Version: {version}/' DEBIAN/control
            rm -r usr/lib/kiln/* usr/share; cp -r "$2" usr/lib/kiln/{version}
            ln -sf ../lib/kiln/{version}/bin/kiln usr/bin/kiln
            dpkg-deb -Zgzip -z1 --build . "$3""#
        );
        machine.shell(&repack, &[&release().join(self.name(machine, VERSION)), files, package]);
    }

    fn install(&self, machine: &Machine, package: &Path) -> Command {
        let mut command = Self::dpkg(machine);
        command.arg("--install").arg(package);
        command
    }

    fn uninstall(&self, machine: &Machine) -> Command {
        let mut command = Self::dpkg(machine);
        command.args(["--remove", "kiln"]);
        command
    }

    fn kiln(&self, machine: &Machine) -> Command {
        machine.command(machine.home.join("usr/bin/kiln"))
    }
}

/// man, bash and zsh each make sense of their file.
fn check_manuals(machine: &Machine, share: &Path, zsh: &str) {
    let page = machine.shell(r#"zcat -f "$1"/man/man1/kiln.1* | groff -k -man -ww -Tutf8 -P-cbou"#, &[share]);
    assert!(page.contains("kiln doctor") && page.contains("--require-gpu") && !page.contains("warning"), "{page}");

    let complete = r#". "$0"; COMP_WORDS=(kiln doctor --j) COMP_CWORD=2; _kiln kiln --j doctor; echo "$COMPREPLY""#;
    let bash = share.join("bash-completion/completions/kiln");
    assert_eq!(passes(Command::new("bash").args(["-c", complete]).arg(bash)), "--json\n");
    passes(Command::new("zsh").arg("-n").arg(share.join(zsh)));
    assert!(share.join("fish/vendor_completions.d/kiln.fish").is_file());
}

#[test]
#[ignore = "needs a finished release, user namespaces, strace, groff and zsh"]
fn script() {
    let Some(machine) = Machine::enter("linux-x86_64") else { return };
    let trial = Trial::new(&machine, &Script);
    trial.run(&Trial::EVERY);
    assert!(trial.install(VERSION).contains("uses cpu/x86-64"));
    check_manuals(&machine, &prefix(&machine).join("share"), "zsh/site-functions/_kiln");
}

#[test]
#[ignore = "needs a finished release, user namespaces, strace, groff and zsh"]
fn deb() {
    let Some(machine) = Machine::enter("linux-x86_64") else { return };
    let deb = Deb::new(&machine, "amd64");
    let trial = Trial::new(&machine, &deb);
    trial.run(&Trial::EVERY);
    trial.install(VERSION);
    check_manuals(&machine, &machine.home.join("usr/share"), "zsh/vendor-completions/_kiln");
}

/// The installers are those of x86-64, so only the faults that concern the program are tried again.
#[test]
#[ignore = "needs a finished release, and user namespaces of Linux 6.7"]
fn aarch64() {
    let Some(mut machine) = Machine::enter("linux-aarch64") else { return };
    // In this namespace alone, the kernel hands aarch64 programs to QEMU, and uname says aarch64.
    let elf = r":aarch64:M:18:\xb7\x00::";
    let register = format!(
        r#"mkdir formats; mount -t binfmt_misc none formats
        printf '%s%s:' '{elf}' "$(command -v "$KILN_RUNNER")" >formats/register"#
    );
    machine.shell(&register, &[]);
    let tools = machine.scratch.join("tools");
    crate::executable(&tools.join("uname"), b"#!/bin/sh\n[ $1 = -m ] && echo aarch64 || echo Linux");
    machine.environment.insert("PATH".into(), format!("{}:{}", tools.display(), std::env::var("PATH").unwrap()));

    Trial::new(&machine, &Script).run(&[Trial::upgrade_and_roll_back, Trial::upgrades_while_running]);
    let deb = Deb::new(&machine, "arm64");
    Trial::new(&machine, &deb).run(&[Trial::upgrade_and_roll_back]);
}
