//! Runs the smoke suite on one library, in a process of its own, since a bad variant may crash or poison it.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use kiln_abi::{Gpu, Variant};
use kiln_smoke::{Report, suite};

/// Runs the smoke suite on a variant and prints the report as JSON. Exits with 1 unless every case passed.
#[derive(Parser)]
struct Arguments {
    library: PathBuf,
    /// The CUDA driver library, real or simulated. A CUDA variant needs it.
    #[arg(long)]
    driver: Option<PathBuf>,
    /// The card's ordinal.
    #[arg(long, default_value_t = 0)]
    device: u32,
    /// Run only this case, or with a final `*` those that start so. May be repeated.
    #[arg(long = "case")]
    cases: Vec<String>,
    /// Only print the cases' names.
    #[arg(long)]
    list: bool,
}

fn main() -> Result<ExitCode> {
    let Arguments { library, driver, device, cases, list } = Arguments::parse();
    let matches = |name: &str, pattern: &String| {
        pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start))
    };
    let mut chosen = suite(driver.is_some());
    chosen.retain(|(name, _)| cases.is_empty() || cases.iter().any(|pattern| matches(name, pattern)));
    ensure!(!chosen.is_empty(), "no case matches {}", cases.join(" or "));
    if list {
        chosen.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(ExitCode::SUCCESS);
    }

    // SAFETY: running the library that the caller names is this program's purpose.
    let variant = unsafe { Variant::load(&std::path::absolute(library)?) }?;
    let gpu = driver.as_deref().map(|driver| Gpu { driver, ordinal: device });
    let report = Report::of(variant, gpu, chosen.into_iter());
    println!("{}", serde_json::to_string(&report)?);
    Ok(if report.passed() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
