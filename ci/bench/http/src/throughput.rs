//! Tokens per second over HTTP, beside those of `kiln bench` with as many sequences.
//!
//! In a round, each client sends one streamed request. The time runs from before the first is sent until the last has
//! been read, so it holds all that the server adds. Sampling is that of `kiln bench`.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::Server;

#[derive(clap::Args)]
pub struct Throughput {
    /// An installed kiln
    kiln: PathBuf,
    model: String,
    #[arg(long, value_delimiter = ',', default_value = "1,8,64")]
    sequences: Vec<usize>,
    /// Tokens to prefill in each sequence; 0 skips it
    #[arg(short, default_value_t = 512)]
    prompt: usize,
    /// Tokens to decode in each sequence; 0 skips it
    #[arg(short = 'n', default_value_t = 128)]
    tokens: usize,
    /// Timed rounds, after one to warm up
    #[arg(short, default_value_t = 3)]
    repetitions: usize,
    /// For both `kiln bench` and `kiln serve`
    #[arg(last = true)]
    options: Vec<String>,
}

impl Throughput {
    pub fn run(self) -> Result<()> {
        let benches: Vec<_> = self.sequences.iter().map(|&sequences| self.bench(sequences)).collect::<Result<_>>()?;
        let server = Server::start(&mut self.kiln("serve"))?;
        println!(
            "| {} | kiln bench | HTTP | ratio |\n|---|--:|--:|--:|",
            benches[0]["variant"].as_str().unwrap_or_default()
        );
        for (&sequences, bench) in self.sequences.iter().zip(benches) {
            for (part, count, prompt, answer) in
                [("decode", self.tokens, 1, self.tokens), ("prefill", self.prompt, self.prompt, 1)]
            {
                let Some(direct) = bench[format!("{part}_tokens_per_s")].as_f64().filter(|_| count > 0) else {
                    continue;
                };
                let rounds = (0..=self.repetitions).map(|_| self.round(&server, sequences, prompt, answer));
                let mut seconds = rounds.collect::<Result<Vec<_>>>()?.split_off(1);
                seconds.sort_by(f64::total_cmp);
                let http = (sequences * count) as f64 / seconds[seconds.len() / 2];
                println!("| {part} {count}, {sequences} at a time | {direct:.0} | {http:.0} | {:.3} |", http / direct);
            }
        }
        eprint!("{}", server.notes());
        Ok(())
    }

    fn kiln(&self, command: &str) -> Command {
        let mut kiln = Command::new(&self.kiln);
        kiln.args([command, &self.model]).args(&self.options);
        kiln
    }

    fn bench(&self, sequences: usize) -> Result<Value> {
        let counts = [("-p", self.prompt), ("-n", self.tokens), ("-r", self.repetitions), ("--sequences", sequences)];
        let counts = counts.into_iter().flat_map(|(flag, count)| [flag.to_owned(), count.to_string()]);
        let output = self.kiln("bench").arg("--json").args(counts).output()?;
        serde_json::from_slice(&output.stdout).with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
    }

    /// The seconds that it takes.
    fn round(&self, server: &Server, sequences: usize, prompt: usize, answer: usize) -> Result<f64> {
        let gate = Barrier::new(sequences);
        let client = || -> Result<[Instant; 2]> {
            // Random, so that no cache holds more than a token or two of it.
            let prompt: Vec<_> = (0..prompt).map(|_| fastrand::u32(..256)).collect();
            let request = json!({
                "model": self.model, "prompt": prompt, "max_tokens": answer, "ignore_eos": true,
                "temperature": 0.8, "top_p": 0.95, "min_p": 0.05, "stream": true, "stream_options": {"include_usage": true},
            });
            gate.wait();
            let start = Instant::now();
            let text = server.post("/v1/completions", &request)?.text()?;
            ensure!(text.contains(&format!("\"completion_tokens\":{answer},")), "an answer is incomplete: {text}");
            Ok([start, Instant::now()])
        };
        let times: Result<Vec<_>> = thread::scope(|scope| {
            let clients: Vec<_> = (0..sequences).map(|_| scope.spawn(client)).collect();
            clients.into_iter().map(|client| client.join().expect("a client does not panic")).collect()
        });
        let mut times = times?.concat();
        times.sort();
        Ok((times[times.len() - 1] - times[0]).as_secs_f64())
    }
}
