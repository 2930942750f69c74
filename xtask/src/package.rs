//! Writes the release from the variants that passed, and the reports on all of them.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::build::Builder;
use crate::cache::{self, Blob, read};
use crate::cargo;
use crate::release::{Program, Release, Signing};
use crate::report::Report;
use crate::smoke::evidence::Verdict;
use crate::smoke::{self, Smoked};

#[derive(clap::Args)]
pub struct Options {
    /// Where the release goes [default: target/dist]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Fail on a variant that cannot run here, and on a demotion that variants.toml does not pin
    #[arg(long)]
    release: bool,
    /// Add what a smoke kit found on another machine
    #[arg(long, value_name = "FILE")]
    evidence: Vec<PathBuf>,
    #[command(flatten)]
    signing: Signing,
}

/// The reports are written whatever the evidence says; the rest only if it allows.
pub fn package(builder: Builder, mut smoked: Vec<Smoked>, options: &Options) -> Result<()> {
    let out = std::path::absolute(options.out.clone().unwrap_or(builder.workshop.output.join("dist")))?;
    smoke::merge(&mut smoked, &options.evidence)?;
    let release = Release::begin(builder.workshop, &[builder.plan], &options.signing, &out)?;
    let released = smoke::gate(&smoked, options.release).and_then(|()| write(release, builder, &smoked));

    let report = Report::new(builder, &smoked, released.as_ref().ok().map(|(archive, _)| archive));
    cache::write(&out.join("report.json"), &serde_json::to_vec_pretty(&report)?)?;
    cache::write(&out.join("report.html"), report.html().as_bytes())?;
    print!("{}", report.table());
    print!("{}", released?.1);
    Ok(())
}

/// The archive, and a line about each package.
fn write(mut release: Release, builder: Builder, smoked: &[Smoked]) -> Result<(Blob, String)> {
    let passed: Vec<_> =
        smoked.iter().filter(|variant| variant.verdict() == Verdict::Passed).map(|variant| &variant.built).collect();
    ensure!(!passed.is_empty(), "no variant could run here, so there is nothing to package");
    if passed.iter().all(|built| built.variant.cuda().is_some()) {
        eprintln!("warning: this package has no CPU variant to fall back on");
    }
    let (cache, path) = (&builder.workshop.cache, cargo::program(builder.workshop)?.path);
    let program = Program::new(cache, cache.store(&read(&path)?)?, || Command::new(&path))?;
    Ok((release.add(builder.plan, &program, &passed)?, release.finish()?))
}
