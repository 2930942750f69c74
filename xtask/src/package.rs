//! Writes the release from the variants that passed, and the reports on all of them.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::cache;
use crate::contents::Contents;
use crate::release::{Release, Signing};
use crate::report::{Archives, Report};
use crate::smoke;
use crate::workshop::Workshop;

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
    pub evidence: Vec<PathBuf>,
    #[command(flatten)]
    signing: Signing,
}

/// The reports are written whatever the evidence says; the rest only if it allows.
pub fn package(workshop: &Workshop, mut contents: Vec<Contents>, options: Options) -> Result<()> {
    let out = std::path::absolute(options.out.unwrap_or(workshop.output.join("dist")))?;
    smoke::merge(&mut contents, &options.evidence)?;
    let plans: Vec<_> = contents.iter().map(|contents| contents.plan).collect();
    let smoked = || contents.iter().flat_map(|contents| &contents.variants);
    let release = Release::begin(workshop, &plans, &options.signing, &out)?;
    let released = smoke::gate(smoked(), options.release).and_then(|()| write(release, &contents));

    let archives = released.as_ref().map(|(archives, _)| archives.clone()).unwrap_or_default();
    let report = Report::new(workshop, smoked(), &archives);
    cache::write(&out.join("report.json"), &serde_json::to_vec_pretty(&report)?)?;
    cache::write(&out.join("report.html"), report.html().as_bytes())?;
    print!("{}", report.table());
    print!("{}", released?.1);
    Ok(())
}

/// The archives, and a line about each package.
fn write(mut release: Release, contents: &[Contents]) -> Result<(Archives, String)> {
    let mut archives = Archives::new();
    for contents @ Contents { plan, program, .. } in contents {
        let (target, passed) = (plan.target, contents.passed());
        ensure!(!passed.is_empty(), "no variant for {target} could run here, so there is nothing to package");
        if passed.iter().all(|built| built.variant.cuda().is_some()) {
            eprintln!("warning: the package for {target} has no CPU variant to fall back on");
        }
        archives.insert(target, release.add(plan, program, &passed)?);
    }
    Ok((archives, release.finish()?))
}
