//! Rust's standard library for another target, built from its source where rustup has not installed one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Toolchain;
use crate::cache::key;
use crate::cargo;
use crate::download::make_once;
use crate::workshop::{command, run};

/// The sysroot to give rustc, unless its own has the target.
pub fn provide(toolchain: &Toolchain) -> Result<Option<PathBuf>> {
    let (workshop, triple) = (toolchain.workshop, toolchain.target.triple());
    if Path::new(cargo::ask_rustc(workshop, &["--print=target-libdir", "--target", triple])?.trim()).exists() {
        return Ok(None);
    }
    let version = cargo::rustc_version(workshop)?;
    let source = toolchain.supply(&format!("rust-src-{version}")).with_context(|| {
        format!("{} needs Rust's standard library for it: run `rustup target add {triple}`", toolchain.target)
    })?;
    let source = source.provide(workshop)?.join("lib/rustlib/src/rust/library");
    let compiler = key(cargo::ask_rustc(workshop, &["--version"])?);
    let sysroot = workshop.cache.toolkits_folder().join(format!("rust-std-{triple}-{}", &compiler[..12]));

    let build = |sysroot: &Path| {
        eprintln!("building Rust's standard library for {triple}, since rustup has not installed it");
        let (cargo, scratch) = (cargo::executable(), workshop.cache.scratch()?);
        let output = scratch.path();
        let mut build = command!(
            &source,
            "{cargo} build --release --locked --package sysroot --features panic-unwind --target {triple}
                --target-dir {output}"
        );
        // Link-time optimisation needs the bitcode.
        let flags = ["-Zforce-unstable-if-unmarked", "-Cembed-bitcode=yes"];
        build.env("RUSTC_BOOTSTRAP", "1").env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        workshop.jobs.share_with(&mut build);
        workshop.jobs.one(|| run(&mut build))?;
        let installed = sysroot.join("lib/rustlib").join(triple);
        fs::create_dir_all(&installed)?;
        Ok(fs::rename(output.join(triple).join("release/deps"), installed.join("lib"))?)
    };
    make_once(workshop, &sysroot, build).with_context(|| format!("cannot build Rust's library for {triple}"))?;
    Ok(Some(sysroot))
}
