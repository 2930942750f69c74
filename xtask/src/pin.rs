//! `cargo xtask pin`: adds a toolkit's packages and their hashes to variants.toml.
//!
//! The packages of one toolkit differ in version, so a conda solver, micromamba, picks them.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cargo_metadata::semver::Version;
use serde::Deserialize;

use crate::cache;
use crate::matrix::{Matrix, Pin};
use crate::toolkit::Toolkit;
use crate::workshop::{Workshop, command};

/// Packages that have nvcc's version.
const COMPILER: [&str; 5] =
    ["cuda-nvcc-tools", "cuda-nvvm-tools", "cuda-nvcc-dev_linux-64", "cuda-nvvm-dev_linux-64", "cuda-crt-dev_linux-64"];
/// Packages that have versions of their own.
const COMPANIONS: [&str; 3] = ["cuda-cuobjdump", "cuda-cudart-dev_linux-64", "cuda-cccl_linux-64"];

#[derive(Deserialize)]
struct Solution {
    actions: Actions,
}

#[derive(Deserialize)]
struct Actions {
    #[serde(rename = "LINK")]
    packages: Vec<Package>,
}

#[derive(Deserialize)]
struct Package {
    name: String,
    subdir: String,
    #[serde(rename = "fn")]
    file: String,
    sha256: String,
}

pub fn pin(workshop: &Workshop, path: &Path, version: &Version) -> Result<()> {
    let matrix = Matrix::read(path)?;
    if matrix.pins.contains_key(version) {
        eprintln!("{} pins {version} already", path.display());
        return Ok(());
    }
    let Pin { targets, packages } = resolve(workshop, &matrix.channel, version)?;
    let mut text = format!("{}\n\n[toolkit.\"{version}\"]\n", matrix.text.trim_end());
    writeln!(text, "targets = {}\n\n[toolkit.\"{version}\".packages]", toml::Value::try_from(targets)?)?;
    text += &toml::to_string(&packages)?;
    cache::write(&path.canonicalize()?, Matrix::parse(path, text)?.text.as_bytes())?;
    eprintln!("pinned {version} in {}", path.display());
    Ok(())
}

/// Finds the packages of a toolkit, and fetches them to learn what it can target.
pub fn resolve(workshop: &Workshop, channel: &str, version: &Version) -> Result<Pin> {
    let scratch = workshop.cache.scratch()?;
    let prefix = scratch.path().join("prefix");
    let compiler = COMPILER.map(|name| format!("{name}=={version}"));
    let companions = COMPANIONS;
    let solved = command!(
        scratch.path(),
        "micromamba create --dry-run --json --yes --prefix {prefix} --override-channels --channel {channel}
            {compiler...} {companions...}"
    )
    .output()
    .context("finding a toolkit that is not pinned needs micromamba on the PATH")?;
    let complaint = String::from_utf8_lossy(&solved.stderr);
    ensure!(solved.status.success(), "{channel} has no complete toolkit with nvcc {version}\n{}", complaint.trim_end());

    let solution: Solution = serde_json::from_slice(&solved.stdout).context("micromamba's answer is unreadable")?;
    let is_wanted = |package: &Package| COMPILER.iter().chain(&COMPANIONS).any(|name| *name == package.name);
    let wanted = solution.actions.packages.into_iter().filter(is_wanted);
    let packages = wanted.map(|package| (format!("{}/{}", package.subdir, package.file), package.sha256)).collect();
    let pin = Pin { targets: Vec::new(), packages };
    let toolkit = Toolkit::pinned(workshop, channel, version, &pin);
    toolkit.provide(workshop)?;
    Ok(Pin { targets: Toolkit::installed(&toolkit.root)?.architectures, ..pin })
}
