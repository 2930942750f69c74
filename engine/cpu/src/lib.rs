//! The CPU back end. Compiled with `-C target-cpu=LEVEL`, this crate is the variant `cpu/LEVEL`.
//!
//! Each step of a plan is a few stages, and each stage a list of tasks for the [`pool`]. A task owns what it writes, so
//! results do not depend on the number of threads. The arithmetic is in [`kernels`].

mod attention;
mod cache;
mod cores;
mod coverage;
mod feed_forward;
#[path = "../../../kernels/cpu/mod.rs"]
mod kernels;
mod multiplier;
mod pages;
mod pool;
mod residual;
mod rotation;
mod weights;

use std::ops::Range;

use anyhow::{Result, ensure};
use bytemuck::{Zeroable, cast_slice};
use kiln_abi::{KernelUse, Options, Span};
use kiln_gguf::Gguf;
use kiln_model::plan::Step;
use kiln_model::{Capacity, Chunk, Engine, Executor, Plan, Rows};

use attention::Attending;
use cache::Cache;
use kernels::attention::Mix;
use kernels::{Dots, Floats, LANES, Words};
use multiplier::{Multiplier, Outputs, Route};
use residual::Residual;
use rotation::Rotation;
use weights::Weights;

kiln_abi::export!(Engine<Cpu>);

const MAX_THREADS: u32 = 1024;

/// A model loaded for the CPU.
pub struct Cpu {
    gguf: Gguf,
    plan: Plan,
    /// One for each step.
    caches: Vec<Cache>,
    mixes: Vec<Mix>,
    workspace: Workspace,
}

/// What every step works with.
struct Workspace {
    multiplier: Multiplier,
    residual: Residual,
    outputs: [Outputs; 3],
}

type Threads = pool::Pool<Scratch>;

/// A thread's own buffers, whose contents last for one task.
#[derive(Default)]
struct Scratch {
    bytes: Vec<u8>,
    panel: Vec<Words>,
    vectors: Vec<Floats>,
    queries: Vec<f32>,
}

impl Executor for Cpu {
    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self> {
        let asked = options.threads;
        ensure!(asked <= MAX_THREADS, "{asked} threads were asked for, and the limit is {MAX_THREADS}");
        let mut threads = Threads::new(if asked == 0 { cores::usable() } else { asked as usize })?;
        let caches = plan.steps.iter().map(|step| Cache::new(step, options)).collect::<Result<_>>()?;
        let weights = Weights::load(&gguf, &plan, fastest_dots()?, &mut threads)?;
        let multiplier = Multiplier::new(threads, weights);
        let workspace = Workspace { multiplier, residual: Residual::default(), outputs: Default::default() };
        Ok(Self { gguf, plan, caches, mixes: Vec::new(), workspace })
    }

    /// Enough tokens to repay the decoding of each strip, for which a mixture needs more.
    fn capacity(&self) -> Capacity {
        let has_experts = self.plan.steps.iter().any(|step| matches!(step, Step::Experts(_)));
        Capacity { tokens: if has_experts { 1024 } else { 512 }, outputs: 64 }
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        let Self { gguf, plan, workspace, .. } = self;
        workspace.residual.embed(gguf, &plan.embedding, &chunk.tokens, &mut workspace.multiplier.threads)?;
        let steps = plan.steps.len();
        let last_attention = plan.steps.iter().rposition(|step| matches!(step, Step::Attention(_)));
        match last_attention.filter(|_| chunk.outputs.len() < chunk.tokens.len()) {
            None => self.run_steps(0..steps, chunk),
            // Once its last keys and values are stored, a token that wants no output has no more effect.
            Some(last) => {
                self.run_steps(0..last, chunk);
                self.store_only(last, chunk);
                if chunk.outputs.is_empty() {
                    return Ok(());
                }
                self.workspace.residual.keep(&chunk.outputs);
                self.run_steps(last..steps, &only_outputs(chunk));
            }
        }
        self.predict(rows);
        Ok(())
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.workspace.multiplier.coverage.kernels()
    }
}

impl Cpu {
    fn run_steps(&mut self, steps: Range<usize>, chunk: &Chunk) {
        let Self { plan, caches, mixes, workspace, .. } = self;
        let mut rotation = None;
        for index in steps {
            match &plan.steps[index] {
                Step::Attention(step) => {
                    rotation.take_if(|rotation: &mut Rotation| rotation.rope != step.rope);
                    let rotation = rotation.get_or_insert_with(|| Rotation::new(&step.rope, chunk));
                    Attending { step, chunk, rotation }.run(&mut caches[index], mixes, workspace);
                }
                Step::FeedForward(step) => feed_forward::dense(step, workspace),
                Step::Experts(step) => feed_forward::mixture(step, workspace),
            }
        }
    }

    /// Fills a step's cache, and leaves the residual stream as it is.
    fn store_only(&mut self, index: usize, chunk: &Chunk) {
        if let Step::Attention(step) = &self.plan.steps[index] {
            let rotation = &Rotation::new(&step.rope, chunk);
            Attending { step, chunk, rotation }.store_only(&mut self.caches[index], &mut self.workspace);
        }
    }

    /// Appends a row for each token of the residual stream.
    fn predict(&mut self, rows: &mut Rows) {
        let Plan { output, output_norm, vocabulary, .. } = &self.plan;
        let Workspace { multiplier, residual, outputs: [logits, ..] } = &mut self.workspace;
        let input = |token, row: &mut [Floats]| residual.normalized(output_norm, token, row);
        multiplier.multiply([output], &Route::direct(residual.tokens()), &input, [logits]);
        let mut row = Vec::with_capacity(vocabulary.div_ceil(LANES));
        for token in 0..residual.tokens() {
            row.clear();
            row.extend(logits.row(token));
            rows.push_logits(&cast_slice(&row)[..*vocabulary]);
        }
    }
}

/// The ends of a chunk's spans that want output.
fn only_outputs(chunk: &Chunk) -> Chunk {
    let end =
        |span: &Span| Span { position: span.position + span.length - span.outputs, length: span.outputs, ..*span };
    Chunk {
        tokens: chunk.outputs.iter().map(|&index| chunk.tokens[index as usize]).collect(),
        spans: chunk.spans.iter().filter(|span| span.outputs > 0).map(end).collect(),
        outputs: (0..chunk.outputs.len() as u32).collect(),
    }
}

/// The fastest that the CPU has and `KILN_CPU_DISABLE` does not rule out.
fn fastest_dots() -> Result<Dots> {
    let disabled = std::env::var_os("KILN_CPU_DISABLE").unwrap_or_default();
    let known = matches!(disabled.to_str(), Some("" | "vnni" | "dotprod"));
    ensure!(known, "KILN_CPU_DISABLE is {disabled:?}, and can only be vnni or dotprod");
    let usable = |dots: &Dots| dots.is_available() && disabled != dots.name;
    Ok(Dots::ALL.iter().copied().rfind(usable).expect("every CPU has the plain ones"))
}

/// The first `length` elements of a buffer that is reused, and grown if need be. They hold whatever they last did.
fn first_of<T: Zeroable + Clone>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        *buffer = vec![T::zeroed(); length];
    }
    &mut buffer[..length]
}
