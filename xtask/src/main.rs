//! Kiln's builder. `dist` runs the stages in order: plan, build, smoke, package.

mod archive;
mod audit;
mod build;
mod cache;
mod cargo;
mod cicc;
mod compile;
mod contents;
mod download;
mod jobs;
mod link;
mod matrix;
mod mutation;
mod package;
mod pin;
mod plan;
mod platform;
mod probe;
mod ptx;
mod release;
mod report;
mod shard;
mod simulate;
mod smoke;
mod target;
mod toolkit;
mod workshop;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use cargo_metadata::semver::Version;
use clap::Parser;

use build::Builder;
use cache::Cache;
use contents::Contents;
use plan::{Plan, Selection};
use platform::Toolchain;
use report::{Archives, Report};
use smoke::Smoked;
use target::Architecture;
use workshop::Workshop;

/// Builds Kiln once for each CUDA toolkit, GPU architecture and CPU level, and runs every build before it ships.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Command {
    /// Build, smoke and package every variant
    Dist {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        options: package::Options,
    },
    /// Check variants.toml, and list what would be built
    Plan {
        #[command(flatten)]
        selection: Selection,
        /// Print the variants and the job matrix as JSON
        #[arg(long)]
        json: bool,
        /// The most CUDA variants in one job
        #[arg(long, value_name = "N", default_value = "5")]
        shard_size: NonZeroUsize,
    },
    /// Compile, audit and link, and print each library's path
    Build(Selection),
    /// Build, then run the smoke suite on each variant, and bisect failures
    Smoke(Selection),
    /// Build and smoke one job's share of a release, into a folder for `package --shards`
    Shard {
        #[command(flatten)]
        selection: Selection,
        /// Add the `kiln` program, as one shard of each target must
        #[arg(long)]
        program: bool,
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Package what `smoke` has passed
    Package {
        #[command(flatten)]
        selection: Selection,
        /// Build nothing, and take the shards and each evidence.json under this folder
        #[arg(long, value_name = "DIR")]
        shards: Option<PathBuf>,
        #[command(flatten)]
        options: package::Options,
    },
    /// Make a smoke kit, for a GPU machine with no Rust and no checkout
    Kit {
        #[command(flatten)]
        selection: Selection,
        /// The architecture of that machine's card
        #[arg(long, value_name = "sm_N")]
        arch: Architecture,
        /// Where the kit goes [default: target/kit]
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
    /// What a kit's `run` calls
    #[command(hide = true)]
    RunKit {
        kit: PathBuf,
        #[arg(long, default_value = "evidence.json")]
        out: PathBuf,
    },
    /// Run a command on a pretend machine, whose GPUs are simulated
    Simulate(simulate::Simulate),
    /// Run one CUDA kernel as built by every toolkit, for every architecture, at every cicc level
    Probe(probe::Probe),
    /// Plant single-instruction mistakes in the kernels, and count how many smoke catches
    Mutate {
        #[command(flatten)]
        selection: Selection,
        #[command(flatten)]
        options: smoke::mutate::Options,
    },
    /// Add a CUDA toolkit's packages and hashes to variants.toml
    Pin {
        /// nvcc's version, such as 13.2.51
        version: Version,
        /// The file to add them to [default: variants.toml]
        #[arg(long, value_name = "FILE")]
        matrix: Option<PathBuf>,
    },
    /// Fetch a table of xtask/supplies.toml, and print its folder
    #[command(hide = true)]
    Supply { name: String },
    /// Remove from the build cache what no build has used lately
    Prune {
        /// Keep what was used within this many days; 0 empties the cache
        #[arg(long, default_value_t = 14)]
        days: u32,
    },
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Dist { selection, options } => building(&selection, |workshop, builders| {
            let contents = |&builder| Contents::new(builder, smoke::smoke(builder, &[cargo::program])?);
            package::package(workshop, builders.iter().map(contents).collect::<Result<_>>()?, options)
        }),
        Command::Plan { selection, json, shard_size } => {
            let plans = Plan::all(&Workshop::open()?, &selection)?;
            if json {
                let variants: Vec<_> = plans.iter().flat_map(Plan::json).collect();
                let jobs: Vec<_> = plans.iter().flat_map(|plan| shard::jobs(plan, shard_size.get())).collect();
                println!("{}", serde_json::json!({"variants": variants, "jobs": jobs}));
            } else {
                print!("{}", plans.iter().map(Plan::table).collect::<String>());
            }
            Ok(())
        }
        Command::Build(selection) => building(&selection, |_, builders| {
            for builder in builders {
                for built in builder.build(&builder.plan.variants, &[])? {
                    println!("{}", builder.publish(&built)?.display());
                }
            }
            Ok(())
        }),
        Command::Smoke(selection) => building(&selection, |workshop, builders| {
            builders.iter().try_for_each(|&builder| judge(workshop, &smoke::smoke(builder, &[])?))
        }),
        Command::Shard { selection, program, out } => building(&selection, |workshop, builders| {
            let &[builder] = builders else { bail!("a shard is for one target") };
            let smoked = smoke::smoke(builder, program.then_some(cargo::program as cargo::Part).as_slice())?;
            judge(workshop, &smoked)?;
            shard::write(builder, smoked, program, &std::path::absolute(out)?)
        }),
        Command::Package { selection, shards: None, options } => building(&selection, |workshop, builders| {
            let contents = |&builder| Contents::new(builder, smoke::as_recorded(builder)?);
            package::package(workshop, builders.iter().map(contents).collect::<Result<_>>()?, options)
        }),
        Command::Package { selection, shards: Some(folder), mut options } => {
            let workshop = Workshop::open()?;
            let plans = Plan::all(&workshop, &selection)?;
            let contents = plans.iter().map(|plan| shard::merge(&workshop, plan, &folder)).collect::<Result<_>>()?;
            options.evidence.extend(shard::files_named("evidence.json", &folder)?);
            package::package(&workshop, contents, options)
        }
        Command::Kit { selection, arch, out } => building_for_host(&selection, |builder| {
            let out = std::path::absolute(out.unwrap_or(builder.workshop.output.join("kit")))?;
            println!("{}", smoke::kit::make(builder, arch, &out)?.display());
            Ok(())
        }),
        Command::RunKit { kit, out } => smoke::kit::run(&kit, &out),
        Command::Simulate(simulate) => simulate.run(),
        Command::Probe(probe) => probe.run(),
        Command::Mutate { selection, options } => {
            building_for_host(&selection, |builder| smoke::mutate::mutate(builder, &options))
        }
        Command::Pin { version, matrix } => {
            let workshop = Workshop::open()?;
            pin::pin(&workshop, &matrix.unwrap_or(workshop.root.join("variants.toml")), &version)
        }
        Command::Supply { name } => {
            let workshop = Workshop::open()?;
            let channel = matrix::Matrix::read(&workshop.root.join("variants.toml"))?.channel;
            let Some(supply) = download::Download::supply(&workshop, &name, &channel) else { bail!("no such table") };
            println!("{}", supply.provide(&workshop)?.display());
            Ok(())
        }
        Command::Prune { days } => {
            let removed = Cache::of_user()?.prune(Duration::from_hours(24) * days)?;
            println!("removed {removed} entries");
            Ok(())
        }
    }
}

/// Plans, then runs `stage` with a builder for each target, as the only build in this checkout.
fn building(selection: &Selection, stage: impl FnOnce(&Workshop, &[Builder]) -> Result<()>) -> Result<()> {
    let workshop = &Workshop::open()?;
    let plans = Plan::all(workshop, selection)?;
    let toolchains = plans.iter().map(|plan| Toolchain::find(workshop, &plan.matrix.channel, plan.target));
    let toolchains = toolchains.collect::<Result<Vec<_>>>()?;
    let builders = plans.iter().zip(&toolchains).map(|(plan, toolchain)| Builder { workshop, plan, toolchain });
    let _claim = workshop.claim_output()?;
    stage(workshop, &builders.collect::<Vec<_>>())
}

fn building_for_host(selection: &Selection, stage: impl FnOnce(Builder) -> Result<()>) -> Result<()> {
    building(selection, |_, builders| match *builders {
        [builder] if builder.plan.target.is_host() => stage(builder),
        _ => bail!("this command is for this machine's target alone: leave out --target"),
    })
}

/// Prints what smoke showed, and fails if a variant did.
fn judge(workshop: &Workshop, smoked: &[Smoked]) -> Result<()> {
    print!("{}", Report::new(workshop, smoked, &Archives::new()).table());
    smoke::gate(smoked, false)
}
