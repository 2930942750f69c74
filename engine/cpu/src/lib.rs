//! The CPU back end. Compiled with `-C target-cpu=LEVEL`, this crate is the variant `cpu/LEVEL`.
//!
//! Each step of a plan is a few stages, and each stage a list of tasks for the [`pool`]. A task owns what it writes, so
//! results do not depend on the number of threads. The arithmetic is in [`kernels`].

mod blocks;
mod cache;
mod cores;
mod coverage;
mod footprint;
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
use kiln_abi::{Footprint, Fork, KernelUse, Options, Span};
use kiln_gguf::Gguf;
use kiln_model::plan::Block;
use kiln_model::{Capacity, Chunk, Engine, Executor, Load, Plan, Rows};

use blocks::{Memory, Pass, Workspace};
use kernels::{Dots, Floats, LANES, Words};
use multiplier::{Multiplier, Route};
use rotation::Rotations;
use weights::Weights;

kiln_abi::export!(Engine<Cpu>);

const MAX_THREADS: u32 = 1024;

/// A model loaded for the CPU.
pub struct Cpu {
    gguf: Gguf,
    plan: Plan,
    /// One for each step.
    memories: Vec<Memory>,
    workspace: Workspace,
}

type Threads = pool::Pool<Scratch>;

/// A thread's own buffers, whose contents last for one task.
#[derive(Default)]
struct Scratch {
    bytes: Vec<u8>,
    panel: Vec<Words>,
    vectors: Vec<Floats>,
    values: Vec<f32>,
}

impl Load for Cpu {
    fn footprint(plan: &Plan, options: &Options) -> Result<Footprint> {
        Ok(footprint::of(plan, options))
    }

    fn load(gguf: Gguf, plan: Plan, options: &Options) -> Result<Self> {
        let asked = options.threads;
        ensure!(asked <= MAX_THREADS, "{asked} threads were asked for, and the limit is {MAX_THREADS}");
        let mut threads = Threads::new(if asked == 0 { cores::usable() } else { asked as usize })?;
        let memory = |(index, block)| match options.share.has(index) {
            true => Memory::new(block, chunk_tokens(&plan), options),
            false => Ok(Memory::None),
        };
        let memories = plan.blocks().enumerate().map(memory).collect::<Result<_>>()?;
        let weights = Weights::load(&gguf, plan.matrices_in(options.share), fastest_dots()?, &mut threads)?;
        Ok(Self { gguf, plan, memories, workspace: Workspace::new(Multiplier::new(threads, weights)) })
    }
}

impl Executor for Cpu {
    fn capacity(&self) -> Capacity {
        Capacity { tokens: chunk_tokens(&self.plan), outputs: 64 }
    }

    fn run(&mut self, chunk: &Chunk, rows: &mut Rows) -> Result<()> {
        self.workspace.start(&self.gguf, &self.plan, chunk)?;
        let (first, steps) = (chunk.steps.start, self.plan.steps.len());
        if chunk.steps.end <= steps {
            self.run_steps(chunk.steps.clone(), chunk);
            let stream = |token| &cast_slice(self.workspace.residual.row(token))[..self.plan.width];
            (0..chunk.tokens.len()).for_each(|token| rows.push_stream(stream(token)));
            return Ok(());
        }
        let last_memory = self.memories.iter().rposition(|memory| !matches!(memory, Memory::None));
        // Once the last step that remembers it has done so, a token that wants no output has no more effect.
        let mut next = first;
        if let Some(last) = last_memory.filter(|&last| last >= first && chunk.outputs.len() < chunk.tokens.len()) {
            self.run_steps(first..last, chunk);
            next = self.remember(last, chunk);
        }
        if !chunk.outputs.is_empty() {
            self.workspace.keep(&chunk.outputs);
            self.run_steps(next..steps, &only_outputs(chunk));
            self.predict(rows);
        }
        Ok(())
    }

    fn fork(&mut self, fork: Fork) -> Result<()> {
        self.workspace.multiplier.threads.for_each(self.memories.iter_mut(), |memory, _| match memory {
            Memory::None => {}
            Memory::Cache(cache) => cache.fork(fork),
            Memory::States(states) => states.fork(fork),
        });
        Ok(())
    }

    fn kernels(&self) -> Vec<KernelUse> {
        self.workspace.multiplier.coverage.kernels()
    }
}

impl Cpu {
    fn run_steps(&mut self, steps: Range<usize>, chunk: &Chunk) {
        let mut rotations = Rotations::new(chunk);
        for index in steps {
            let step = &self.plan.steps[index];
            let owner = step.block.cache_owner().unwrap_or(index);
            let pass = Pass { chunk, post: step.post.as_ref(), workspace: &mut self.workspace };
            pass.run(&step.block, &mut self.memories[owner], &mut rotations);
        }
    }

    /// Runs as little of a step as fills its memory, and returns the first step that has not run to its end.
    fn remember(&mut self, index: usize, chunk: &Chunk) -> usize {
        if let (Block::Attention(block), Memory::Cache(cache)) =
            (&self.plan.steps[index].block, &mut self.memories[index])
        {
            let pass = Pass { chunk, post: None, workspace: &mut self.workspace };
            pass.store_only(block, cache, Rotations::new(chunk).of(&block.rope));
            return index;
        }
        self.run_steps(index..index + 1, chunk);
        index + 1
    }

    /// Appends a row for each token of the residual stream.
    fn predict(&mut self, rows: &mut Rows) {
        let Plan { output, output_norm, vocabulary, .. } = &self.plan;
        let Workspace { multiplier, residual, outputs: [logits, ..], .. } = &mut self.workspace;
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

/// Enough tokens to repay the decoding of each strip, for which a mixture needs more.
fn chunk_tokens(plan: &Plan) -> usize {
    if plan.blocks().any(|block| matches!(block, Block::Experts(_))) { 1024 } else { 512 }
}

/// Each span of a chunk, with the indices of its tokens.
fn spans(chunk: &Chunk) -> impl Iterator<Item = (&Span, Range<usize>)> {
    chunk.spans.iter().scan(0, |next, span| {
        let first = std::mem::replace(next, *next + span.length as usize);
        Some((span, first..*next))
    })
}

/// The ends of a chunk's spans that want output.
fn only_outputs(chunk: &Chunk) -> Chunk {
    let end =
        |span: &Span| Span { position: span.position + span.length - span.outputs, length: span.outputs, ..*span };
    Chunk {
        tokens: chunk.outputs.iter().map(|&index| chunk.tokens[index as usize]).collect(),
        spans: chunk.spans.iter().filter(|span| span.outputs > 0).map(end).collect(),
        outputs: (0..chunk.outputs.len() as u32).collect(),
        ..Chunk::default()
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

/// The items at `indices`, which must ascend.
fn picked<T>(mut items: impl Iterator<Item = T>, indices: impl Iterator<Item = usize>) -> impl Iterator<Item = T> {
    let mut passed = 0;
    indices
        .map(move |index| items.nth(index - std::mem::replace(&mut passed, index + 1)).expect("there is such an item"))
}

/// The first `length` elements of a buffer that is reused, and grown if need be. They hold whatever they last did.
fn first_of<T: Zeroable + Clone>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        *buffer = vec![T::zeroed(); length];
    }
    &mut buffer[..length]
}
