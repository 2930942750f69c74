//! `cargo xtask mutate`: measures the smoke suite by how many planted mistakes it catches.
//!
//! The shipped library stays as it is. The simulator is given a mutant of one module's PTX in place of the real one.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::{Context, Result, ensure};

use super::device::Device;
use super::evidence::Case;
use crate::build::{Builder, Built, Module};
use crate::cargo;
use crate::mutation::{Mutation, mutations};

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

/// A variant, and what each case launches in it unmutated.
struct Subject<'a> {
    built: &'a Built,
    /// The cheapest first.
    cases: Vec<Case>,
    /// By module.
    ptx: Vec<String>,
}

struct Mutant<'a> {
    subject: &'a Subject<'a>,
    module: &'a Module,
    ptx: &'a str,
    mutation: Mutation<'a>,
}

pub fn mutate(builder: Builder, options: &Options) -> Result<()> {
    let variants: Vec<_> = builder.plan.variants.iter().filter(|variant| variant.cuda().is_some()).cloned().collect();
    let built = builder.build(&variants, &[cargo::simulator, cargo::smoke_suite])?;
    let jobs = &builder.workshop.jobs;
    let subjects = jobs.map(&Vec::from_iter(&built), |built| Subject::new(builder, built))?;

    let mut mutants = Vec::new();
    for subject in &subjects {
        for (module, ptx) in subject.built.modules.iter().zip(&subject.ptx) {
            mutants.extend(mutations(ptx).into_iter().map(|mutation| Mutant { subject, module, ptx, mutation }));
        }
    }
    let possible = mutants.len();
    fastrand::Rng::with_seed(options.seed).shuffle(&mut mutants);
    mutants.truncate(options.count);
    let is_wanted = |(number, _): &(usize, _)| options.numbers.is_empty() || options.numbers.contains(number);
    let mutants: Vec<_> = (1..).zip(mutants).filter(is_wanted).collect();
    let caught = jobs.map(&mutants, |(number, mutant)| mutant.is_caught(builder, *number))?;

    let (tried, caught) = (caught.len(), caught.into_iter().filter(|&caught| caught).count());
    println!("smoke caught {caught} of {tried} mutants, drawn from {possible}");
    ensure!(tried > 0 && 100 * caught >= GOAL * tried, "that is less than {GOAL}%");
    Ok(())
}

/// The newest driver that the variant's toolkit knows, so that no path is closed to the engine.
fn device(builder: Builder, built: &Built) -> Result<Device> {
    let cuda = built.variant.cuda().context("only CUDA variants are mutated")?;
    let version = &cuda.toolkit.version;
    Device::simulated(builder.toolchain, cuda, &format!("{}.{}", version.major, version.minor), 1)
}

impl<'a> Subject<'a> {
    fn new(builder: Builder, built: &'a Built) -> Result<Self> {
        let (cache, suite) = (&builder.workshop.cache, cargo::smoke_suite(builder.toolchain)?);
        let run = device(builder, built)?.run(&suite.path, &cache.path(&built.library), None, cache.scratch()?)?;
        ensure!(run.failure().is_none(), "{} fails unmutated: run `cargo xtask smoke`", built.variant.id());
        let ptx = built.modules.iter().map(|module| fs::read_to_string(cache.path(&module.compiled.ptx)));
        let mut cases = run.answer.cases;
        cases.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Ok(Self { built, cases, ptx: ptx.collect::<Result<_, _>>()? })
    }
}

impl Mutant<'_> {
    /// Prints it if it survives, and whether any case even reached its instruction.
    fn is_caught(&self, builder: Builder, number: usize) -> Result<bool> {
        let caught = self.fails_with(builder, &self.mutation.replacement)?;
        if !caught {
            let how = if self.fails_with(builder, "trap")? { "unnoticed" } else { "unreached" };
            let (variant, place) = (self.subject.built.variant.id(), self.mutation.describe(self.ptx));
            println!("{number} {how}: {variant} {} at {place}", self.mutation.kernel);
        }
        Ok(caught)
    }

    /// Puts `instruction` in its place, and runs the cases that launch its kernel until one fails.
    fn fails_with(&self, builder: Builder, instruction: &str) -> Result<bool> {
        let (cache, built) = (&builder.workshop.cache, self.subject.built);
        let folder = cache.scratch()?;
        for module in &built.modules {
            let name = folder.path().join(format!("{}.ptx", module.compiled.cubin.sha256));
            if module.name == self.module.name {
                fs::write(name, self.mutation.put(instruction, self.ptx))?;
            } else {
                symlink(cache.path(&module.compiled.ptx), name)?;
            }
        }
        let (device, suite) = (device(builder, built)?.with_ptx(folder.path()), cargo::smoke_suite(builder.toolchain)?);
        let (library, kernel) = (cache.path(&built.library), format!("{}/{}", self.module.name, self.mutation.kernel));
        for case in self.subject.cases.iter().filter(|case| case.launched.contains(&kernel)) {
            if let Some(failure) = device.run(&suite.path, &library, Some(&case.name), cache.scratch()?)?.failure() {
                ensure!(!failure.contains("cannot simulate"), "a mutant is no valid PTX: {failure}");
                return Ok(true);
            }
        }
        Ok(false)
    }
}
