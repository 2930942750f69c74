//! Runs the smoke suite on each variant, on every device that can take it, and records the evidence.

mod bisect;
mod device;
pub mod evidence;
pub mod kit;
pub mod mutate;

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use cargo_metadata::semver::Version;

use crate::build::{Builder, Built};
use crate::cache::{self, Blob, key};
use crate::cargo::{self, Part};
use crate::contents::Contents;
use crate::plan::Variant;
use crate::platform::emulator::Emulator;
use crate::target::{Architecture, CpuLevel};
use device::{Card, Device};
use evidence::{Evidence, Kind, Run, Verdict, read_json};

const RECORD: &str = "evidence.json";

/// A library, and what running it showed.
pub struct Smoked {
    pub built: Built,
    pub evidence: Evidence,
}

struct Smoker<'a> {
    builder: Builder<'a>,
    /// What runs the target's files, unless this machine does.
    emulator: Option<Emulator>,
    cards: Vec<Card>,
}

impl Smoked {
    pub fn verdict(&self) -> Verdict {
        self.evidence.verdict(&self.built)
    }
}

/// Builds and smokes the plan's variants, and demotes the modules that a compiler got wrong.
pub fn smoke(builder: Builder, later: &[Part]) -> Result<Vec<Smoked>> {
    let has_cuda = builder.plan.variants.iter().any(|variant| variant.cuda().is_some());
    let simulator = has_cuda.then_some(cargo::simulator as Part);
    let parts: Vec<_> =
        simulator.into_iter().chain([cargo::smoke_suite as Part]).chain(later.iter().copied()).collect();
    let emulator = Emulator::provide(builder.toolchain)?;
    let built = builder.build(&builder.plan.variants, &parts)?;

    let cards = if has_cuda && emulator.is_none() { Card::all() } else { Vec::new() };
    let smoker = Smoker { builder, emulator, cards };
    let evidence = builder.workshop.jobs.map(&built, |built| smoker.evidence(built, None))?;
    let mut smoked: Vec<_> =
        built.into_iter().zip(evidence).map(|(built, evidence)| Smoked { built, evidence }).collect();
    for variant in &mut smoked {
        // One incurable failure stops the build, so bisecting more would only delay the news.
        if !bisect::cure(&smoker, variant)? {
            break;
        }
    }
    for Smoked { built, evidence } in &smoked {
        builder.publish(built)?;
        cache::write(&builder.folder(&built.variant).join(RECORD), &serde_json::to_vec(evidence)?)?;
    }
    Ok(smoked)
}

/// The variants with the evidence that `smoke` recorded, which must be for the libraries as they are now.
pub fn as_recorded(builder: Builder) -> Result<Vec<Smoked>> {
    let smoked = |(built, evidence): (Built, Option<Evidence>)| {
        let missing = || format!("this build of {} has not been smoked: run `cargo xtask smoke`", built.variant.id());
        Ok(Smoked { evidence: evidence.with_context(missing)?, built })
    };
    rebuild(builder, &[cargo::program])?.into_iter().map(smoked).collect()
}

/// Builds the plan's variants as the last smoke run left them, with its evidence where that is for the same library.
fn rebuild(builder: Builder, later: &[Part]) -> Result<Vec<(Built, Option<Evidence>)>> {
    let record = |variant: &Variant| read_json::<Evidence>(&builder.folder(variant).join(RECORD)).ok();
    let as_smoked = |variant: &Variant| record(variant).map_or(variant.clone(), |record| demoted(variant, &record));
    let variants: Vec<_> = builder.plan.variants.iter().map(as_smoked).collect();
    let with_record = |built: Built| {
        let record = record(&built.variant).filter(|record| record.sha256 == built.library.sha256);
        (built, record)
    };
    Ok(builder.build(&variants, later)?.into_iter().map(with_record).collect())
}

/// The variant at the levels that bisection left it.
pub fn demoted(planned: &Variant, evidence: &Evidence) -> Variant {
    let mut variant = planned.clone();
    if let Variant::Cuda(cuda) = &mut variant {
        for demotion in &evidence.demotions {
            cuda.cicc.entry(demotion.module.clone()).and_modify(|level| *level = demotion.to.min(*level));
        }
    }
    variant
}

/// Adds the runs that smoke kits returned in `files`. Evidence for another build of a variant is an error.
pub fn merge(contents: &mut [Contents], files: &[PathBuf]) -> Result<()> {
    for file in files {
        for Evidence { id, target, sha256, runs, .. } in read_json::<Vec<Evidence>>(file)? {
            let mut known = contents.iter_mut().flat_map(|all| &mut all.variants).map(|variant| &mut variant.evidence);
            let Some(evidence) = known.find(|known| known.id == id && known.target == target) else { continue };
            let (file, ours) = (file.display(), &evidence.sha256);
            ensure!(sha256 == *ours, "{file} is about another {id} ({sha256}, not {ours}): make and run a new kit");
            evidence.runs.extend(runs);
        }
    }
    Ok(())
}

/// Fails if a variant did. A release must also have run every variant, at the levels that variants.toml gives.
pub fn gate<'a>(smoked: impl IntoIterator<Item = &'a Smoked>, release: bool) -> Result<()> {
    let mut failures = Vec::new();
    for variant in smoked {
        let id = variant.evidence.name();
        let demotions = variant.evidence.demotions.iter().map(|demotion| {
            let evidence::Demotion { module, from, to, cause, pin } = demotion;
            format!(
                "{id}: module {module} was demoted from cicc {from} to {to}, as it failed {cause}\n\
                 Pin it in variants.toml:\n\n{pin}"
            )
        });
        let mut doubts: Vec<_> = demotions.collect();
        match variant.verdict() {
            Verdict::Passed => {}
            Verdict::NotRun => doubts.push(format!("{id} is left out, since this machine cannot run it")),
            Verdict::Failed(failure) => failures.push(format!("{id} failed {failure}")),
        }
        for doubt in doubts {
            if release {
                failures.push(format!("--release refuses this: {doubt}"))
            } else {
                eprintln!("warning: {doubt}")
            }
        }
    }
    if !failures.is_empty() {
        bail!(failures.join("\n"));
    }
    Ok(())
}

impl Smoker<'_> {
    /// Runs the suite, or one `case` of it, on each device.
    fn evidence(&self, built: &Built, case: Option<&str>) -> Result<Evidence> {
        let run =
            |(device, library): (Device, Blob)| self.run(built, &device.under(self.emulator.as_ref()), &library, case);
        let runs = self.trials(built)?.into_iter().map(run).collect::<Result<_>>()?;
        Ok(Evidence::new(built.variant.id(), self.builder.plan.target, built.library.sha256.clone(), runs))
    }

    /// Each device for a variant, with the library that it runs.
    fn trials(&self, built: &Built) -> Result<Vec<(Device, Blob)>> {
        let shipped = |device| (device, built.library.clone());
        let cuda = match &built.variant {
            Variant::Cpu(level) => {
                // QEMU cannot lend Wine a level that this machine lacks.
                let can_run = !self.builder.plan.target.is_windows() || *level <= CpuLevel::of_host();
                return Ok(Device::cpus(*level).into_iter().filter(|_| can_run).map(shipped).collect());
            }
            Variant::Cuda(cuda) => cuda,
        };
        let mut trials = Vec::new();
        let (workshop, Version { major, minor, .. }) = (self.builder.workshop, &cuda.toolkit.version);
        // The oldest driver that may get the variant. From sm_90 on, a newer one also lets a graph's launches overlap.
        let newer = (cuda.architecture >= Architecture(90) && *minor > 0).then_some(*minor);
        let threads = workshop.jobs.threads_each(self.builder.plan.variants.len());
        for minor in [0].into_iter().chain(newer) {
            trials.push(shipped(Device::simulated(
                self.builder.toolchain,
                cuda,
                &format!("{major}.{minor}"),
                threads,
            )?));
        }
        for card in self.cards.iter().filter(|card| card.accepts(*major)) {
            let library = library_for(self.builder, built, card.architecture)?;
            trials.extend(library.map(|(evidence, library)| (card.device(evidence), library)));
        }
        Ok(trials)
    }

    /// Only a pass is cached: a failure may be the machine's.
    fn run(&self, built: &Built, device: &Device, library: &Blob, case: Option<&str>) -> Result<Run> {
        let (cache, suite) = (&self.builder.workshop.cache, cargo::smoke_suite(self.builder.toolchain)?);
        let key = key((&suite.sha256, library, device.evidence, &device.name, &device.identity, case));
        if let Some(run) = cache.recall(&key) {
            return Ok(run);
        }
        cache.load(library)?;
        let run = device.run(&suite.path, &cache.path(library), case, cache.scratch()?)?;
        announce(&built.variant.id(), &run);
        if run.failure().is_none() {
            cache.remember(&key, &run)?;
        }
        Ok(run)
    }
}

/// The library that can run `built`'s kernels on a card: the shipped one, or else a proxy.
fn library_for(builder: Builder, built: &Built, card: Architecture) -> Result<Option<(Kind, Blob)>> {
    let Some(cuda) = built.variant.cuda().filter(|cuda| !cuda.architecture.runs_on(card)) else {
        return Ok(Some((Kind::Native, built.library.clone())));
    };
    let explain = |reason: &anyhow::Error| {
        let reason = format!("{reason:#}").lines().take(2).collect::<Vec<_>>().join(": ");
        eprintln!("{} has no proxy for {card}: {reason}", cuda.id());
    };
    Ok(builder.proxy(built, cuda, card)?.inspect_err(explain).ok().map(|proxy| (Kind::Proxy, proxy)))
}

fn announce(id: &str, run: &Run) {
    let outcome = if run.failure().is_none() { "passed" } else { "FAILED" };
    eprintln!("smoked {id} in {:.1} s: {outcome} ({}, {})", run.seconds, run.evidence, run.device);
}
