//! Builds the Rust parts, and learns from cargo's messages where they are.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use cargo_metadata::Message;

use crate::cache::{read, sha256};
use crate::target::CpuLevel;
use crate::workshop::{Workshop, command, run};

#[derive(Clone)]
pub struct Artifact {
    pub path: PathBuf,
    pub sha256: String,
}

/// What cargo has built in this run, by its arguments.
#[derive(Default)]
pub struct Artifacts(Mutex<HashMap<&'static str, Artifact>>);

pub type Part = fn(&Workshop) -> Result<Artifact>;

/// The `kiln` program.
pub fn program(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, "build --release --package kiln --bin kiln", "")
}

pub fn smoke_suite(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, "build --release --package kiln-smoke --bin kiln-smoke", "")
}

/// The stand-in driver library.
pub fn simulator(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, "build --release --package kiln-simulator --lib", "so")
}

/// The program that runs and judges a probe's builds.
pub fn probe(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, "build --release --package kiln-probe", "")
}

pub fn cuda_engine(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, "rustc --release --package kiln-cuda --lib --crate-type staticlib -- -Dwarnings", "a")
}

/// Cargo gives every level's archive the same path: use one before building the next.
pub fn cpu_engine(workshop: &Workshop, level: CpuLevel) -> Result<Artifact> {
    let flags = format!("-Dwarnings -Ctarget-cpu={}", level.target_cpu());
    build(workshop, &format!("rustc --release --package kiln-cpu --lib --crate-type staticlib -- {flags}"), "a")
}

/// The program that downloads toolkits.
pub fn fetcher(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, "build --locked --manifest-path xtask/fetch/Cargo.toml", "")
}

fn once(workshop: &Workshop, arguments: &'static str, extension: &str) -> Result<Artifact> {
    let artifacts = || workshop.artifacts.0.lock().unwrap();
    if let Some(artifact) = artifacts().get(arguments) {
        return Ok(artifact.clone());
    }
    let artifact = build(workshop, arguments, extension)?;
    Ok(artifacts().entry(arguments).or_insert(artifact).clone())
}

/// Runs cargo, and returns the last file with `extension` that it reports.
fn build(workshop: &Workshop, arguments: &str, extension: &str) -> Result<Artifact> {
    let cargo = std::env::var_os("CARGO").unwrap_or("cargo".into());
    let mut words = arguments.split(' ');
    let verb = words.next();
    let mut command = command!(&workshop.root, "{cargo} {verb...} --quiet --message-format=json-render-diagnostics");
    workshop.jobs.share_with(command.args(words).env("CARGO_TARGET_DIR", &workshop.output));
    let mut child = command.stdout(Stdio::piped()).spawn().context("cannot run cargo")?;

    let mut path = None;
    for message in Message::parse_stream(std::io::BufReader::new(child.stdout.take().expect("it is piped"))) {
        let Message::CompilerArtifact(built) = message? else { continue };
        if !built.fresh && !built.target.is_custom_build() {
            eprintln!("compiled {}", built.target.name);
        }
        path = built.filenames.into_iter().find(|file| file.extension().unwrap_or("") == extension).or(path);
    }
    ensure!(child.wait()?.success(), "`cargo {arguments}` failed");
    let path: PathBuf = path.with_context(|| format!("`cargo {arguments}` made no such file as expected"))?.into();
    Ok(Artifact { sha256: sha256(&read(&path)?), path })
}

/// The version of rustc, such as `1.95.0`.
pub fn rustc_version(workshop: &Workshop) -> Result<String> {
    let rustc = std::env::var_os("RUSTC").unwrap_or("rustc".into());
    let banner = run(&mut command!(&workshop.root, "{rustc} --version"))?;
    Ok(banner.split(' ').nth(1).context("rustc names no version")?.to_owned())
}

/// Refuses flags that would compile the program and every level's dependencies for more than the baseline.
/// Wherever they are set, they have reached the builder itself.
pub fn check_flags() -> Result<()> {
    ensure!(
        !cfg!(target_feature = "sse3"),
        "RUSTFLAGS or a cargo config picks a processor, so the package would crash on older ones: run with RUSTFLAGS=''"
    );
    Ok(())
}
