//! Prints a Markdown table of Kiln against llama.cpp on the CPU. `ci/bench/cpu` supplies the models.
//!
//! The two take turns, and each keeps its best round, since other work on a machine only ever slows a round down.

mod bandwidth;
mod process;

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
    #[arg(required = true)]
    models: Vec<PathBuf>,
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
    /// Runs a program with some options, and the model last.
    fn run(&self, program: &Path, options: &str, model: &Path) -> Result<process::Finished> {
        process::run(Command::new(program).args(options.split(' ')).arg(model))
    }

    fn kiln(&self, model: &Path) -> Result<Figures> {
        let Self { kiln, threads, prompt, tokens, depth, .. } = self;
        let options = format!("bench --threads {threads} -p {prompt} -n {tokens} --depth {depth} -r 1 --json");
        let bench = self.run(kiln, &options, model)?;
        let report: Value = serde_json::from_slice(&bench.output)?;
        let mut start = Command::new(kiln);
        start.arg("run").arg(model).args(["w", "--raw", "-n", "1", "--threads", &threads.to_string()]);
        Ok(Figures {
            prefill: rate(&report["prefill_tokens_per_s"])?,
            decode: rate(&report["decode_tokens_per_s"])?,
            start_seconds: process::run(&mut start)?.seconds,
            peak_bytes: bench.peak_bytes,
        })
    }

    fn peer(&self, model: &Path) -> Result<Figures> {
        let Self { peer, threads, prompt, tokens, depth, .. } = self;
        let run = |options: &str| self.run(peer, &format!("-t {threads} -r 1 -o json {options} -m"), model);
        let rate_of = |bench: &process::Finished| rate(&serde_json::from_slice::<Value>(&bench.output)?[0]["avg_ts"]);
        let (prefill, decode) = (run(&format!("-p {prompt} -n 0"))?, run(&format!("-p 0 -n {tokens} -d {depth}"))?);
        Ok(Figures {
            prefill: rate_of(&prefill)?,
            decode: rate_of(&decode)?,
            start_seconds: run("-p 0 -n 1 --no-warmup")?.seconds,
            peak_bytes: prefill.peak_bytes.max(decode.peak_bytes),
        })
    }

    fn row(&self, model: &Path, bandwidth: f64) -> Result<String> {
        let (mut kiln, mut peer) = (self.kiln(model)?, self.peer(model)?);
        for _ in 1..self.rounds.get() {
            (kiln, peer) = (kiln.best(self.kiln(model)?), peer.best(self.peer(model)?));
        }
        let file_bytes = model.metadata()?.len() as f64;
        let cells = [
            model.file_stem().unwrap_or_default().display().to_string(),
            format!("{:.0} / {:.0}", kiln.prefill, peer.prefill),
            format!("{:.2}", kiln.prefill / peer.prefill),
            format!("{:.1} / {:.1}", kiln.decode, peer.decode),
            format!("{:.2}", kiln.decode / peer.decode),
            format!("{:.0}%", 100.0 * kiln.decode * bandwidth::bytes_a_token(model, self.depth)? / bandwidth),
            format!("{:.2} / {:.2}", kiln.start_seconds, peer.start_seconds),
            format!("{:.2} / {:.2}", kiln.peak_bytes / file_bytes, peer.peak_bytes / file_bytes),
        ];
        Ok(format!("| {} |", cells.join(" | ")))
    }
}

fn rate(value: &Value) -> Result<f64> {
    value.as_f64().context("a benchmark's report lacks its rate")
}

fn main() -> Result<()> {
    let bench = Bench::parse();
    let Bench { threads, prompt, tokens, depth, rounds, .. } = bench;
    let bandwidth = bandwidth::measure(threads.get())?;
    println!("Kiln / llama.cpp, best of {rounds}. Threads: {threads}. Read bandwidth: {:.1} GB/s.\n", bandwidth / 1e9);
    println!(
        "| model | prefill {prompt}, tokens/s | ratio | decode {tokens} at depth {depth}, tokens/s | ratio \
         | of bandwidth | start, s | peak memory ÷ file |\n|---|---|---|---|---|---|---|---|"
    );
    for model in &bench.models {
        println!("{}", bench.row(model, bandwidth)?);
    }
    Ok(())
}
