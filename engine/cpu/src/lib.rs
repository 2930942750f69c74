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

use anyhow::{Result, ensure};
use bytemuck::{Zeroable, cast_slice};
use kiln_abi::{KernelUse, Options};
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
    /// One for each attention step.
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
        let caches = plan.steps.iter().filter_map(|step| match step {
            Step::Attention(step) => Some(Cache::new(step, options)),
            _ => None,
        });
        let caches = caches.collect::<Result<_>>()?;
        let weights = Weights::load(&gguf, &plan, fastest_dots()?, &mut threads)?;
        let multiplier = Multiplier::new(threads, weights);
        let workspace = Workspace { multiplier, residual: Residual::default(), outputs: Default::default() };
        Ok(Self { gguf, plan, caches, mixes: Vec::new(), workspace })
    }

    /// A dense chunk's inputs should stay in the caches. A mixture needs more tokens to give each expert enough.
    fn capacity(&self) -> Capacity {
        let has_experts = self.plan.steps.iter().any(|step| matches!(step, Step::Experts(_)));
        Capacity { tokens: if has_experts { 1024 } else { 256 }, outputs: 64 }
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        let Self { gguf, plan, caches, mixes, workspace } = self;
        workspace.residual.embed(gguf, &plan.embedding, &chunk.tokens, &mut workspace.multiplier.threads)?;
        let (mut caches, mut rotation) = (caches.iter_mut(), None);
        for step in &plan.steps {
            match step {
                Step::Attention(step) => {
                    rotation.take_if(|rotation: &mut Rotation| rotation.rope != step.rope);
                    let rotation = rotation.get_or_insert_with(|| Rotation::new(&step.rope, chunk));
                    let cache = caches.next().expect("each attention step has a cache");
                    Attending { step, chunk, rotation }.run(cache, mixes, workspace);
                }
                Step::FeedForward(step) => feed_forward::dense(step, workspace),
                Step::Experts(step) => feed_forward::mixture(step, workspace),
            }
        }
        if !chunk.outputs.is_empty() {
            self.predict(&chunk.outputs, rows);
        }
        Ok(())
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.workspace.multiplier.coverage.kernels()
    }
}

impl Cpu {
    fn predict(&mut self, tokens: &[u32], rows: &mut Rows) {
        let Plan { output, output_norm, vocabulary, .. } = &self.plan;
        let Workspace { multiplier, residual, outputs: [logits, ..] } = &mut self.workspace;
        let input = |index: usize, row: &mut [Floats]| residual.normalized(output_norm, tokens[index] as usize, row);
        multiplier.multiply([output], &Route::direct(tokens.len()), &input, [logits]);
        let mut row = Vec::with_capacity(vocabulary.div_ceil(LANES));
        for index in 0..tokens.len() {
            row.clear();
            row.extend(logits.row(index));
            rows.push_logits(&cast_slice(&row)[..*vocabulary]);
        }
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
