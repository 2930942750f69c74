//! `kiln-http throughput KILN MODEL` and `kiln-http soak KILN`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use kiln_gguf::Format;
use kiln_http::soak::{self, Outcome};
use kiln_http::{Server, throughput};
use kiln_model::Family;
use kiln_model::seeded::Recipe;

#[derive(Parser)]
enum Task {
    /// Compare the throughput over HTTP with that of `kiln bench`
    Throughput(throughput::Throughput),
    /// Keep 64 clients busy with a tiny model, and check every answer and the memory
    Soak {
        /// An installed kiln
        kiln: PathBuf,
        #[arg(long, default_value_t = 300)]
        seconds: u64,
    },
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Throughput(task) => task.run(),
        Task::Soak { kiln, seconds } => soak(&kiln, Duration::from_secs(seconds)),
    }
}

fn soak(kiln: &Path, time: Duration) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let model = folder.path().join("tiny.gguf");
    std::fs::write(&model, Recipe::new(Family::Llama, Format::F32).generate())?;
    let server = Server::start(Command::new(kiln).args(["serve", "--threads", "1"]).arg(model))?;
    let Outcome { checked, left, refused, resident_kib } = soak::run(&server, "tiny", time)?;
    println!("{checked} answers were right, {left} clients left, and {refused} bad requests were refused");
    println!("KiB resident after each tenth of the time: {resident_kib:?}");
    let (settled, most) = (resident_kib[2], resident_kib[3..].iter().max().expect("there are ten"));
    ensure!(*most <= settled + settled / 20, "memory grew by more than 5% after it had settled");
    Ok(())
}
