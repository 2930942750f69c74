//! The smoke kit: the suite, a library for each variant and this program, for a machine with no Rust and no checkout.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::device::{Card, Device};
use super::evidence::{Evidence, Kind, read_json};
use crate::archive::Archive;
use crate::build::Builder;
use crate::cache::{self, read, sha256};
use crate::cargo;
use crate::plan::Variant;
use crate::target::{Architecture, CpuLevel, Target};

const INDEX: &str = "kit.json";
const SUITE: &str = "kiln-smoke";
const LAUNCHER: &str = "#!/bin/sh\n# Smokes every variant here, and writes evidence.json, or the file given with --out.\n\
                        kit=$(dirname \"$0\")\nexec \"$kit/xtask\" run-kit \"$kit\" \"$@\"\n";

#[derive(Serialize, Deserialize)]
struct Entry {
    id: String,
    /// Of the library that ships.
    shipped: String,
    /// Of the library in the kit, which for a proxy is another.
    carried: String,
    evidence: Kind,
    needs: Needs,
}

#[derive(Serialize, Deserialize)]
enum Needs {
    Cpu(CpuLevel),
    Gpu { card: Architecture, cuda: u64 },
}

/// Writes the kit for cards of one architecture into `out`.
pub fn make(builder: Builder, card: Architecture, out: &Path) -> Result<PathBuf> {
    let workshop = builder.workshop;
    let variants = super::rebuild(builder, &[cargo::smoke_suite])?;
    let libraries = workshop.jobs.map(&variants, |(built, _)| super::library_for(builder, built, card))?;

    let mut archive = Archive::new(&workshop.cache, format!("kiln-smoke-kit-{card}"));
    let mut entries = Vec::new();
    for ((built, _), library) in variants.iter().zip(libraries) {
        let Some((evidence, library)) = library else { continue };
        let needs = match &built.variant {
            Variant::Cpu(level) => Needs::Cpu(*level),
            Variant::Cuda(cuda) => Needs::Gpu { card, cuda: cuda.toolkit.version.major },
        };
        let (id, shipped) = (built.variant.id(), built.library.sha256.clone());
        archive.library(&format!("{id}/{}", builder.plan.target.library()), &library);
        entries.push(Entry { id, shipped, carried: library.sha256, evidence, needs });
    }
    archive.text(INDEX, serde_json::to_vec_pretty(&entries)?);
    archive.program("run", LAUNCHER.into());
    archive.program("sanitize", read(&workshop.root.join("ci/sanitize"))?);
    archive.program(SUITE, read(&cargo::smoke_suite(builder.toolchain)?.path)?);
    archive.program("xtask", read(&std::env::current_exe()?)?);
    Ok(archive.write(out)?.0)
}

/// Runs an unpacked kit, and writes what it showed to `out`, failures included.
pub fn run(kit: &Path, out: &Path) -> Result<()> {
    let (kit, cards, target) = (std::path::absolute(kit)?, Card::all(), Target::host()?);
    let mut all = Vec::new();
    let entries: Vec<Entry> = read_json(&kit.join(INDEX))?;
    if entries.is_empty() {
        eprintln!("warning: this kit is empty, since none of its variants has a proxy for such a card");
        return Ok(());
    }
    for Entry { id, shipped, carried, evidence, needs } in entries {
        let devices = match needs {
            Needs::Cpu(level) => Device::cpus(level),
            Needs::Gpu { card, cuda } => {
                let found = cards.iter().find(|found| found.architecture == card);
                let found = found.with_context(|| format!("this kit needs a working {card} card, and none is here"))?;
                Vec::from_iter(found.accepts(cuda).then(|| found.device(evidence)))
            }
        };
        if devices.is_empty() {
            eprintln!("warning: {id} is left out, since this machine cannot run it");
            continue;
        }
        let library = kit.join(&id).join(target.library());
        ensure!(sha256(&read(&library)?) == carried, "{} is damaged: unpack the kit again", library.display());
        let run = |device: &Device| {
            device.run(&kit.join(SUITE), &library, None, tempfile::tempdir()?).inspect(|run| super::announce(&id, run))
        };
        let runs = devices.iter().map(run).collect::<Result<_>>()?;
        all.push(Evidence::new(id, target, shipped, runs));
        cache::write(&std::path::absolute(out)?, &serde_json::to_vec(&all)?)?;
    }
    let failure = |evidence: &Evidence| Some(format!("{} failed {}", evidence.id, evidence.failure()?));
    let failures: Vec<_> = all.iter().filter_map(failure).collect();
    ensure!(failures.is_empty(), failures.join("\n"));
    ensure!(!all.is_empty(), "this machine can run nothing of the kit");
    eprintln!("wrote {}: give it to `cargo xtask package --evidence`", out.display());
    Ok(())
}
