//! Prints a Markdown table of Kiln against llama.cpp on the CPU. `ci/bench/cpu` supplies the models.
//!
//! The two take turns, and each keeps its best round, since other work on a machine only ever slows a round down.

mod bandwidth;
mod needs;
mod process;
mod types;

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Parser;
use serde_json::Value;

#[derive(Parser)]
#[command(about)]
struct Bench {
    /// An installed kiln
    kiln: PathBuf,
    /// llama.cpp's llama-bench, built for the CPU only
    peer: PathBuf,
    #[arg(required_unless_present = "types")]
    models: Vec<PathBuf>,
    /// Also time a small model of each tensor type
    #[arg(long)]
    types: bool,
    #[arg(long, default_value_t = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN))]
    threads: NonZeroUsize,
    /// Tokens to prefill, from an empty cache
    #[arg(long, default_value = "512")]
    prompt: NonZeroUsize,
    /// Tokens to decode
    #[arg(long, default_value = "32")]
    tokens: NonZeroUsize,
    /// Tokens in the cache when decoding starts
    #[arg(long, default_value_t = 0)]
    depth: usize,
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Keep one core busy all the while, as another program might
    #[arg(long)]
    rival: bool,
}

#[derive(Clone, Copy)]
struct Figures {
    prefill: f64,
    decode: f64,
    /// From the start of a process to its end, with one token.
    start_seconds: f64,
    peak_bytes: f64,
}

impl Figures {
    fn best(self, other: Self) -> Self {
        Self {
            prefill: self.prefill.max(other.prefill),
            decode: self.decode.max(other.decode),
            start_seconds: self.start_seconds.min(other.start_seconds),
            peak_bytes: self.peak_bytes.max(other.peak_bytes),
        }
    }
}

impl Bench {
    fn kiln(&self, model: &Path) -> Result<Figures> {
        let Self { threads, prompt, tokens, depth, .. } = self;
        let run = |verb: &str, options: &str| {
            let options = format!("{options} --threads {threads}");
            process::run(Command::new(&self.kiln).arg(verb).arg(model).args(options.split(' ')))
        };
        let bench = run("bench", &format!("--json -r 1 -p {prompt} -n {tokens} -d {depth}"))?;
        Ok(Figures {
            prefill: reported(&bench, "/prefill_tokens_per_s")?,
            decode: reported(&bench, "/decode_tokens_per_s")?,
            start_seconds: run("run", "w --raw -n 1")?.seconds,
            peak_bytes: bench.peak_bytes,
        })
    }

    fn peer(&self, model: &Path) -> Result<Figures> {
        let Self { threads, prompt, tokens, depth, .. } = self;
        let run = |options: String| {
            let options = format!("-o json -r 1 -t {threads} {options} -m");
            process::run(Command::new(&self.peer).args(options.split(' ')).arg(model))
        };
        // Its depth would apply to the prompt too.
        let (prefill, decode) = (run(format!("-p {prompt} -n 0"))?, run(format!("-p 0 -n {tokens} -d {depth}"))?);
        Ok(Figures {
            prefill: reported(&prefill, "/0/avg_ts")?,
            decode: reported(&decode, "/0/avg_ts")?,
            start_seconds: run("-p 0 -n 1 --no-warmup".into())?.seconds,
            peak_bytes: prefill.peak_bytes.max(decode.peak_bytes),
        })
    }

    fn row(&self, name: &str, model: &Path, bandwidth: f64) -> Result<String> {
        // Neither is to be the one that waits for the disk.
        std::io::copy(&mut File::open(model)?, &mut std::io::sink())?;
        let (mut kiln, mut peer) = (self.kiln(model)?, self.peer(model)?);
        for _ in 1..self.rounds.get() {
            (kiln, peer) = (kiln.best(self.kiln(model)?), peer.best(self.peer(model)?));
        }
        let depth = self.depth + self.tokens.get();
        let needs = needs::of(model, depth, depth.max(self.prompt.get()))?;
        let cells = [
            name.into(),
            format!("{:.0} / {:.0}", kiln.prefill, peer.prefill),
            format!("{:.2}", kiln.prefill / peer.prefill),
            format!("{:.1} / {:.1}", kiln.decode, peer.decode),
            format!("{:.2}", kiln.decode / peer.decode),
            format!("{:.0}%", 100.0 * kiln.decode * needs.read_bytes / bandwidth),
            format!("{:.2} / {:.2}", kiln.start_seconds, peer.start_seconds),
            format!("{:.2} / {:.2}", kiln.peak_bytes / needs.held_bytes, peer.peak_bytes / needs.held_bytes),
        ];
        Ok(format!("| {} |", cells.join(" | ")))
    }
}

fn reported(run: &process::Finished, pointer: &str) -> Result<f64> {
    let report: Value = serde_json::from_slice(&run.output)?;
    report.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("a benchmark's report lacks {pointer}"))
}

fn main() -> Result<()> {
    let bench = Bench::parse();
    let Bench { threads, prompt, tokens, depth, rounds, .. } = bench;
    let bandwidth = bandwidth::measure(threads.get())?;
    println!("Kiln / llama.cpp, best of {rounds}. Threads: {threads}. Read bandwidth: {:.1} GB/s.\n", bandwidth / 1e9);
    println!(
        "| model | prefill {prompt}, tokens/s | ratio | decode {tokens} at depth {depth}, tokens/s | ratio \
         | of bandwidth | start, s | peak memory ÷ need |\n|---|---|---|---|---|---|---|---|"
    );
    if bench.rival {
        std::thread::spawn(|| {
            loop {
                std::hint::black_box(());
            }
        });
    }
    for model in &bench.models {
        println!("{}", bench.row(&model.file_stem().unwrap_or_default().to_string_lossy(), model, bandwidth)?);
    }
    for recipe in types::recipes().filter(|_| bench.types) {
        let model = tempfile::NamedTempFile::new()?;
        fs::write(&model, recipe.generate())?;
        println!("{}", bench.row(&recipe.format.to_string(), model.path(), bandwidth)?);
    }
    Ok(())
}
