//! Builds the Rust parts, and learns from cargo's messages where they are.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use cargo_metadata::Message;

use crate::cache::{read, sha256};
use crate::platform::Toolchain;
use crate::target::{CpuLevel, Target};
use crate::workshop::{Workshop, command, run};

#[derive(Clone)]
pub struct Artifact {
    pub path: PathBuf,
    pub sha256: String,
}

/// What cargo has built in this run, by its target and arguments.
#[derive(Default)]
pub struct Artifacts(Mutex<BTreeMap<(Option<Target>, String), Artifact>>);

pub type Part = fn(&Toolchain) -> Result<Artifact>;

/// The `kiln` program.
pub fn program(toolchain: &Toolchain) -> Result<Artifact> {
    executable_of(toolchain, "rustc --release --package kiln --bin kiln")
}

pub fn smoke_suite(toolchain: &Toolchain) -> Result<Artifact> {
    executable_of(toolchain, "rustc --release --package kiln-smoke --bin kiln-smoke")
}

/// The stand-in driver library. Programs for any Linux use the host's.
pub fn simulator(toolchain: &Toolchain) -> Result<Artifact> {
    let (other, extension) = if toolchain.target.is_windows() { (Some(toolchain), "dll") } else { (None, "so") };
    once(toolchain.workshop, other, "build --release --package kiln-simulator --lib", &[], extension)
}

/// The program that runs and judges a probe's builds.
pub fn probe(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, None, "build --release --package kiln-probe", &[], "")
}

pub fn cuda_engine(toolchain: &Toolchain) -> Result<Artifact> {
    once(toolchain.workshop, Some(toolchain), &engine(toolchain, "kiln-cuda"), &["-Dwarnings".into()], "a")
}

/// Cargo gives every level's archive the same path: use one before building the next.
pub fn cpu_engine(toolchain: &Toolchain, level: CpuLevel) -> Result<Artifact> {
    let flags = ["-Dwarnings".into(), format!("-Ctarget-cpu={}", level.target_cpu())];
    build(toolchain.workshop, Some(toolchain), &engine(toolchain, "kiln-cpu"), &flags, "a")
}

/// The program that downloads conda packages.
pub fn fetcher(workshop: &Workshop) -> Result<Artifact> {
    once(workshop, None, "build --locked --manifest-path xtask/fetch/Cargo.toml", &[], "")
}

fn engine(toolchain: &Toolchain, package: &str) -> String {
    // MinGW's linker cannot drop unused functions, which in every variant together would add 9 MB to the archive.
    let pruning = if toolchain.target.is_windows() { " --config profile.release.lto=true" } else { "" };
    format!("rustc --release --package {package} --lib --crate-type staticlib{pruning}")
}

fn executable_of(toolchain: &Toolchain, arguments: &str) -> Result<Artifact> {
    let flags: Vec<_> = toolchain.link_flags().iter().map(|flag| format!("-Clink-arg={flag}")).collect();
    once(toolchain.workshop, Some(toolchain), arguments, &flags, if toolchain.target.is_windows() { "exe" } else { "" })
}

fn once(
    workshop: &Workshop,
    toolchain: Option<&Toolchain>,
    arguments: &str,
    flags: &[String],
    extension: &str,
) -> Result<Artifact> {
    let artifacts = || workshop.artifacts.0.lock().unwrap();
    let key = (toolchain.map(|toolchain| toolchain.target), arguments.to_owned());
    if let Some(artifact) = artifacts().get(&key) {
        return Ok(artifact.clone());
    }
    let artifact = build(workshop, toolchain, arguments, flags, extension)?;
    Ok(artifacts().entry(key).or_insert(artifact).clone())
}

/// Runs cargo, with `flags` for the last crate alone, and returns the last file with `extension` that it reports.
/// Without a toolchain, it builds a tool for this machine.
fn build(
    workshop: &Workshop,
    toolchain: Option<&Toolchain>,
    arguments: &str,
    flags: &[String],
    extension: &str,
) -> Result<Artifact> {
    let (cargo, words) = (executable(), arguments.split(' '));
    let mut command = command!(&workshop.root, "{cargo} {words...} --quiet --message-format=json-render-diagnostics");
    toolchain.inspect(|toolchain| toolchain.configure(&mut command));
    command.arg("--target-dir").arg(&workshop.output).args(flags.first().map(|_| "--")).args(flags);
    workshop.jobs.share_with(&mut command);
    // These describe the builder, and ring would be compiled anew whenever they come or go.
    let is_ours = |name: &OsString| name == "CARGO_MANIFEST_DIR" || name.as_encoded_bytes().starts_with(b"CARGO_PKG_");
    for name in std::env::vars_os().map(|(name, _)| name).filter(is_ours) {
        command.env_remove(name);
    }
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

pub fn executable() -> OsString {
    std::env::var_os("CARGO").unwrap_or("cargo".into())
}

pub fn ask_rustc(workshop: &Workshop, arguments: &[&str]) -> Result<String> {
    let rustc = std::env::var_os("RUSTC").unwrap_or("rustc".into());
    run(&mut command!(&workshop.root, "{rustc} {arguments...}"))
}

/// The version of rustc, such as `1.95.0`.
pub fn rustc_version(workshop: &Workshop) -> Result<String> {
    Ok(ask_rustc(workshop, &["--version"])?.split(' ').nth(1).context("rustc names no version")?.to_owned())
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
