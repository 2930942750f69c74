//! setup.exe, which makensis builds from dist/install/setup.nsi.

use std::process::Command;

use anyhow::{Context, Result};

use super::Signing;
use crate::archive::Archive;
use crate::cache::{self, Blob, key, read};
use crate::target::Target;
use crate::workshop::{Workshop, run};

const NAME: &str = "kiln-setup.exe";

pub fn pack(workshop: &Workshop, signing: &Signing, payload: &Archive) -> Result<Blob> {
    let (cache, target) = (&workshop.cache, Target::WindowsX86_64);
    let nsis = run(Command::new("makensis").arg("-VERSION"))
        .context("setup.exe needs NSIS 3.08 or later: on Debian or Ubuntu, install the package nsis")?;
    let (script, hook) = (super::source(workshop, "setup.nsi")?, signing.hook(target));
    let make = || {
        let scratch = cache.scratch()?;
        let folder = scratch.path();
        payload.unpack(&folder.join("files"))?;
        cache::write(&folder.join("setup.nsi"), script.as_bytes())?;
        // It stays in the caller's folder, where the hook expects to run.
        let mut makensis = Command::new("makensis");
        makensis.args(["-NOCD", "-NOCONFIG", "-WX", "-V2", &format!("-DVERSION={}", workshop.version)]);
        makensis.args(hook.is_some().then_some("-DSIGN")).envs(hook.iter().flatten().cloned());
        run(makensis.arg(folder.join("setup.nsi")).env("KILN_SCRATCH", folder).env("LC_ALL", "C.UTF-8"))?;
        cache.store(&read(&folder.join(NAME))?)
    };
    // The hook signs the uninstaller on its way in, and no key can tell what it will make of it.
    let setup = if hook.is_some() { make() } else { cache.step(&key((nsis, &script, payload.key())), make) }?;
    signing.sign_code(cache, target, NAME, &setup)
}
