//! `cargo xtask mutate`: measures the smoke suite by how many planted mistakes it catches.
//!
//! The shipped library stays as it is. The simulator is given a mutant of one module's PTX in place of the real one.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::device::Device;
use super::evidence::Run;
use crate::build::{Builder, Built, Module};
use crate::cargo;
use crate::mutation::{Mutation, mutations};
use crate::workshop::{command, run};

/// The share that the suite must catch, in per cent.
const GOAL: usize = 90;

#[derive(clap::Args)]
pub struct Options {
    /// How many mutants to try
    #[arg(long, default_value_t = 300)]
    count: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Try only this one of them, such as a survivor of the last run
    #[arg(long = "mutant", value_name = "NUMBER")]
    numbers: Vec<usize>,
}

struct Mutant<'a> {
    built: &'a Built,
    module: &'a Module,
    ptx: &'a str,
    mutation: Mutation<'a>,
}

/// One case on one variant, unmutated.
struct Trial<'a> {
    case: &'a str,
    seconds: f64,
    /// The numbers of the mutants whose instruction it runs.
    reaches: Vec<usize>,
}

pub fn mutate(builder: Builder, options: &Options) -> Result<()> {
    let variants: Vec<_> = builder.plan.variants.iter().filter(|variant| variant.cuda().is_some()).cloned().collect();
    let built = builder.build(&variants, &[cargo::simulator, cargo::smoke_suite])?;
    let (cache, jobs) = (&builder.workshop.cache, &builder.workshop.jobs);

    let modules = built.iter().flat_map(|built| built.modules.iter().map(move |module| (built, module)));
    let texts = modules.clone().map(|(_, module)| fs::read_to_string(cache.path(&module.compiled.ptx)));
    let texts = texts.collect::<Result<Vec<_>, _>>()?;
    let mut mutants = Vec::new();
    for ((built, module), ptx) in modules.zip(&texts) {
        mutants.extend(mutations(ptx).into_iter().map(|mutation| Mutant { built, module, ptx, mutation }));
    }
    let possible = mutants.len();
    fastrand::Rng::with_seed(options.seed).shuffle(&mut mutants);
    let is_wanted = |(number, _): &(usize, _)| options.numbers.is_empty() || options.numbers.contains(number);
    let mutants: Vec<_> = (1..=options.count).zip(mutants).filter(is_wanted).collect();

    let suite = cargo::smoke_suite(builder.toolchain)?.path;
    let cases = run(&mut command!(".", "{suite} any --driver any --list"))?;
    let subjects = built.iter().filter(|built| mutants.iter().any(|(_, mutant)| mutant.is_of(built)));
    let pairs: Vec<_> = subjects.flat_map(|built| cases.lines().map(move |case| (built, case))).collect();
    let mut trials = jobs.map(&pairs, |&(built, case)| Trial::new(builder, built, case, &mutants))?;
    trials.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));

    let caught = jobs.map(&mutants, |(number, mutant)| {
        let cases: Vec<_> = trials.iter().filter(|trial| trial.reaches.contains(number)).map(|it| it.case).collect();
        let caught = mutant.is_caught(builder, &cases)?;
        if !caught {
            let (how, variant) = (if cases.is_empty() { "unreached" } else { "unnoticed" }, mutant.built.variant.id());
            println!(
                "{number} {how}: {variant} {} at {}",
                mutant.mutation.kernel,
                mutant.mutation.describe(mutant.ptx)
            );
        }
        Ok(caught)
    })?;
    let (tried, caught) = (caught.len(), caught.into_iter().filter(|&caught| caught).count());
    println!("smoke caught {caught} of {tried} mutants, drawn from {possible}");
    ensure!(tried > 0 && 100 * caught >= GOAL * tried, "that is less than {GOAL}%");
    Ok(())
}

/// Runs a case with one of the simulator's variables set. The driver is the newest that the variant's toolkit knows,
/// so that no path is closed to the engine.
fn run_case(builder: Builder, built: &Built, case: &str, variable: &'static str, path: &Path) -> Result<Run> {
    let cuda = built.variant.cuda().context("only CUDA variants are mutated")?;
    let (cache, version) = (&builder.workshop.cache, &cuda.toolkit.version);
    let device = Device::simulated(builder.toolchain, cuda, &format!("{}.{}", version.major, version.minor), 1)?;
    let suite = cargo::smoke_suite(builder.toolchain)?.path;
    device.with(variable, path).run(&suite, &cache.path(&built.library), Some(case), cache.scratch()?)
}

impl<'a> Trial<'a> {
    fn new(builder: Builder, built: &Built, case: &'a str, mutants: &[(usize, Mutant)]) -> Result<Self> {
        let folder = builder.workshop.cache.scratch()?;
        let log = folder.path().join("reach");
        let run = run_case(builder, built, case, "KILN_SIM_REACH", &log)?;
        if let Some(failure) = run.failure() {
            bail!("unmutated, {} fails {failure}", built.variant.id());
        }
        let log = fs::read_to_string(log)?;
        let reached: HashSet<_> = log.lines().collect();
        let is_reached = |Mutant { mutation, .. }: &Mutant| {
            reached.contains(format!("{} {}", mutation.kernel, mutation.offset()).as_str())
        };
        let reaches = mutants.iter().filter(|(_, mutant)| mutant.is_of(built) && is_reached(mutant));
        Ok(Self { case, seconds: run.seconds, reaches: reaches.map(|&(number, _)| number).collect() })
    }
}

impl Mutant<'_> {
    fn is_of(&self, built: &Built) -> bool {
        std::ptr::eq(self.built, built)
    }

    /// Runs `cases` until one fails.
    fn is_caught(&self, builder: Builder, cases: &[&str]) -> Result<bool> {
        let cache = &builder.workshop.cache;
        let folder = cache.scratch()?;
        for module in &self.built.modules {
            let name = folder.path().join(format!("{}.ptx", module.compiled.cubin.sha256));
            if module.name == self.module.name {
                fs::write(name, self.mutation.apply(self.ptx))?;
            } else {
                symlink(cache.path(&module.compiled.ptx), name)?;
            }
        }
        for case in cases {
            if let Some(failure) = run_case(builder, self.built, case, "KILN_SIM_PTX", folder.path())?.failure() {
                ensure!(!failure.contains("cannot simulate"), "a mutant is no valid PTX: {failure}");
                return Ok(true);
            }
        }
        Ok(false)
    }
}
