//! Kiln's builder. `dist` runs the stages in order: plan, build, smoke, package.

mod archive;
mod audit;
mod build;
mod cache;
mod cargo;
mod cicc;
mod compile;
mod jobs;
mod link;
mod matrix;
mod mutation;
mod package;
mod pin;
mod plan;
mod probe;
mod ptx;
mod release;
mod report;
mod simulate;
mod smoke;
mod target;
mod toolkit;
mod workshop;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use cargo_metadata::semver::Version;
use clap::Parser;

use build::Builder;
use cache::Cache;
use plan::{Plan, Selection};
use report::Report;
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
        #[arg(long)]
        json: bool,
    },
    /// Compile, audit and link, and print each library's path
    Build(Selection),
    /// Build, then run the smoke suite on each variant, and bisect failures
    Smoke(Selection),
    /// Package what `smoke` has passed
    Package {
        #[command(flatten)]
        selection: Selection,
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
        Command::Dist { selection, options } => building(&selection, |builder| {
            package::package(builder, smoke::smoke(builder, &[cargo::program])?, &options)
        }),
        Command::Plan { selection, json } => {
            let plan = Plan::new(&Workshop::open()?, &selection)?;
            print!("{}", if json { serde_json::to_string(&plan.json())? + "\n" } else { plan.table() });
            Ok(())
        }
        Command::Build(selection) => building(&selection, |builder| {
            for built in builder.build(&builder.plan.variants, &[])? {
                println!("{}", builder.publish(&built)?.display());
            }
            Ok(())
        }),
        Command::Smoke(selection) => building(&selection, |builder| {
            let smoked = smoke::smoke(builder, &[])?;
            print!("{}", Report::new(builder, &smoked, None).table());
            smoke::gate(&smoked, false)
        }),
        Command::Package { selection, options } => {
            building(&selection, |builder| package::package(builder, smoke::as_recorded(builder)?, &options))
        }
        Command::Kit { selection, arch, out } => building(&selection, |builder| {
            let out = std::path::absolute(out.unwrap_or(builder.workshop.output.join("kit")))?;
            println!("{}", smoke::kit::make(builder, arch, &out)?.display());
            Ok(())
        }),
        Command::RunKit { kit, out } => smoke::kit::run(&kit, &out),
        Command::Simulate(simulate) => simulate.run(),
        Command::Probe(probe) => probe.run(),
        Command::Mutate { selection, options } => {
            building(&selection, |builder| smoke::mutate::mutate(builder, &options))
        }
        Command::Pin { version, matrix } => {
            let workshop = Workshop::open()?;
            pin::pin(&workshop, &matrix.unwrap_or(workshop.root.join("variants.toml")), &version)
        }
        Command::Prune { days } => {
            let removed = Cache::of_user()?.prune(Duration::from_hours(24) * days)?;
            println!("removed {removed} entries");
            Ok(())
        }
    }
}

/// Plans, then runs `stage` as the only build in this checkout.
fn building(selection: &Selection, stage: impl FnOnce(Builder) -> Result<()>) -> Result<()> {
    let workshop = Workshop::open()?;
    let plan = Plan::new(&workshop, selection)?;
    let _claim = workshop.claim_output()?;
    stage(Builder { workshop: &workshop, plan: &plan })
}
