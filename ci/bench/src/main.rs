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

use process::Finished;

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
    /// For a busy machine: use one thread, and count CPU time
    #[arg(long, conflicts_with_all = ["threads", "depth"])]
    cpu_time: bool,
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

#[derive(Clone, Copy)]
enum Engine {
    Kiln,
    Peer,
}

impl Bench {
    /// Runs an engine's own benchmark, with one timed repetition.
    fn bench(&self, engine: Engine, model: &Path, prompt: usize, tokens: usize) -> Result<Finished> {
        let depth = if tokens > 0 { self.depth } else { 0 };
        let (program, options) = match engine {
            Engine::Kiln => (&self.kiln, "bench --json"),
            Engine::Peer if self.cpu_time => (&self.peer, "-o json --no-warmup"),
            Engine::Peer => (&self.peer, "-o json"),
        };
        let options = format!("{options} --threads {} -r 1 -p {prompt} -n {tokens} -d {depth}", self.threads);
        let model_flag = matches!(engine, Engine::Peer).then_some("-m");
        process::run(Command::new(program).args(options.split(' ')).args(model_flag).arg(model))
    }

    /// Loads the model and makes one token.
    fn start(&self, engine: Engine, model: &Path) -> Result<Finished> {
        let threads = self.threads.to_string();
        match engine {
            Engine::Kiln => process::run(Command::new(&self.kiln).arg("run").arg(model).args([
                "w",
                "--raw",
                "-n",
                "1",
                "--threads",
                &threads,
            ])),
            Engine::Peer => process::run(
                Command::new(&self.peer)
                    .args(["-t", &threads, "-r", "1", "-p", "0", "-n", "1", "--no-warmup", "-m"])
                    .arg(model),
            ),
        }
    }

    fn figures(&self, engine: Engine, model: &Path) -> Result<Figures> {
        let (prompt, tokens) = (self.prompt.get(), self.tokens.get());
        // By CPU time, each run makes one more token, and a run of that token alone is taken off it.
        let extra = usize::from(self.cpu_time);
        let (prefill, decode) =
            (self.bench(engine, model, prompt, extra)?, self.bench(engine, model, 0, tokens + extra)?);
        let (start, peak_bytes) = (self.start(engine, model)?, prefill.peak_bytes.max(decode.peak_bytes));
        if self.cpu_time {
            let overhead = self.bench(engine, model, 0, extra)?.user_seconds;
            // Kiln always does its work once more, to warm up.
            let passes = if matches!(engine, Engine::Kiln) { 2 } else { 1 };
            let rate = |count: usize, run: Finished| (passes * count) as f64 / (run.user_seconds - overhead);
            let start_seconds = start.user_seconds + start.system_seconds;
            return Ok(Figures {
                prefill: rate(prompt, prefill),
                decode: rate(tokens, decode),
                start_seconds,
                peak_bytes,
            });
        }
        let [prefill_at, decode_at] = match engine {
            Engine::Kiln => ["/prefill_tokens_per_s", "/decode_tokens_per_s"],
            Engine::Peer => ["/0/avg_ts"; 2],
        };
        let (prefill, decode) = (reported(&prefill, prefill_at)?, reported(&decode, decode_at)?);
        Ok(Figures { prefill, decode, start_seconds: start.seconds, peak_bytes })
    }

    fn row(&self, model: &Path, bandwidth: f64) -> Result<String> {
        let round = || anyhow::Ok((self.figures(Engine::Kiln, model)?, self.figures(Engine::Peer, model)?));
        let (mut kiln, mut peer) = round()?;
        for _ in 1..self.rounds.get() {
            let next = round()?;
            (kiln, peer) = (kiln.best(next.0), peer.best(next.1));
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

fn reported(run: &Finished, pointer: &str) -> Result<f64> {
    let report: Value = serde_json::from_slice(&run.output)?;
    report.pointer(pointer).and_then(Value::as_f64).with_context(|| format!("a benchmark's report lacks {pointer}"))
}

fn main() -> Result<()> {
    let mut bench = Bench::parse();
    if bench.cpu_time {
        bench.threads = NonZeroUsize::MIN;
    }
    let Bench { threads, prompt, tokens, depth, rounds, .. } = bench;
    let bandwidth = bandwidth::measure(threads.get(), bench.cpu_time)?;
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
