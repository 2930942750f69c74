//! `kiln bench`: the median speed of several repetitions, after one to warm up.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use kiln_loader::{Options, Speed, Workload};
use kiln_sampling::Sampling;

use crate::console;
use crate::model::{self, Model};

#[derive(clap::Args)]
pub struct Bench {
    #[command(flatten)]
    model: Model,
    /// Tokens to prefill from an empty cache; 0 skips it
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    prompt: u32,
    /// Tokens to decode; 0 skips it
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    tokens: u32,
    /// Tokens in the cache when decoding starts
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Sequences to run together; speeds are their total
    #[arg(long, value_name = "N", default_value = "1")]
    sequences: NonZeroUsize,
    /// Timed repetitions
    #[arg(short, long, value_name = "N", default_value = "5")]
    repetitions: NonZeroUsize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let path = model::path(&self.model.name)?;
        let [prompt, generate, depth] = [self.prompt, self.tokens, self.depth].map(|count| count as usize);
        ensure!(prompt + generate > 0, "with -p 0 and -n 0 there is nothing to measure");
        let prefill = Workload { prompt, generate: 0, depth: 0 };
        let decode = Workload { prompt: 0, generate, depth: if generate > 0 { depth } else { 0 } };
        let options = self.model.engine.options();
        let context = options.context.or(Some(prefill.context().max(decode.context())));
        let loader = model::loader(Options { context, sequences: self.sequences.get(), ..options })?;
        let mut engine = loader.open(&path, 0)?;

        let mut measure = |workload: Workload, rate: fn(Speed) -> f64| -> Result<Spread> {
            let runs = (0..=self.repetitions.get()).map(|_| engine.measure(&workload, Sampling::DEFAULT).map(rate));
            Ok(Spread::of(&mut runs.collect::<Result<Vec<_>>>()?[1..]))
        };
        let prefill = measure(prefill, |speed| speed.prefill_tokens_per_s)?;
        let decode = measure(decode, |speed| speed.decode_tokens_per_s)?;

        if self.json {
            let report = serde_json::json!({
                "variant": engine.variant(),
                "prefill_tokens_per_s": prefill.median,
                "decode_tokens_per_s": decode.median,
                "prompt": prompt,
                "tokens": generate,
                "depth": depth,
                "sequences": self.sequences,
            });
            return console::print(&format!("{report}\n"));
        }
        if prompt > 0 {
            prefill.print(&format!("prefill {prompt}"))?;
        }
        if generate > 0 {
            decode.print(&format!("decode {generate} at depth {depth}"))?;
        }
        Ok(())
    }
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of(samples: &mut [f64]) -> Self {
        samples.sort_by(f64::total_cmp);
        let last = samples.len() - 1;
        Self { least: samples[0], median: samples[last / 2].midpoint(samples[last.div_ceil(2)]), most: samples[last] }
    }

    fn print(&self, label: &str) -> Result<()> {
        let Self { least, median, most } = self;
        console::print(&format!("{label:<28}{median:>10.1} tokens/s  ({least:.1} to {most:.1})\n"))
    }
}
