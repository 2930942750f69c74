//! The blocks of a plan, each run on a chunk's tokens.

mod attention;
mod delta_net;
mod network;

use anyhow::Result;
use kiln_abi::Options;
use kiln_gguf::Gguf;
use kiln_model::plan::{Block, Post};
use kiln_model::{Chunk, Plan};

use crate::cache::{Cache, Mixed, Shape};
use crate::kernels::delta_net::Head;
use crate::multiplier::{Multiplier, Outputs};
use crate::residual::Residual;
use crate::rotation::Rotations;
use delta_net::States;

/// What a step keeps of each sequence.
pub enum Memory {
    None,
    Cache(Cache),
    States(States),
}

/// What every step works with.
pub struct Workspace {
    pub multiplier: Multiplier,
    pub residual: Residual,
    pub outputs: [Outputs; 6],
    layer_inputs: Residual,
    mixed: Mixed,
    recalled: Vec<Head>,
}

/// One step on one chunk.
pub struct Pass<'a> {
    pub chunk: &'a Chunk,
    pub post: Option<&'a Post>,
    pub workspace: &'a mut Workspace,
}

impl Memory {
    pub fn new(block: &Block, chunk_tokens: usize, options: &Options) -> Result<Self> {
        match (Shape::of(block), block) {
            (Some(shape), _) => Cache::new(shape, chunk_tokens, options).map(Self::Cache),
            (None, Block::DeltaNet(block)) => States::new(block, options).map(Self::States),
            _ => Ok(Self::None),
        }
    }

    /// What [`Memory::new`] would take once it is full.
    pub fn bytes(block: &Block, chunk_tokens: usize, options: &Options) -> usize {
        match (Shape::of(block), block) {
            (Some(shape), _) => Cache::bytes(shape, chunk_tokens, options),
            (None, Block::DeltaNet(block)) => States::bytes(block, options),
            _ => 0,
        }
    }
}

impl Workspace {
    pub fn new(multiplier: Multiplier) -> Self {
        let (residual, outputs, layer_inputs, mixed, recalled) = Default::default();
        Self { multiplier, residual, outputs, layer_inputs, mixed, recalled }
    }

    /// Readies the first step's input.
    pub fn start(&mut self, gguf: &Gguf, plan: &Plan, chunk: &Chunk) -> Result<()> {
        let inputs = plan.layer_inputs_for(plan.steps.iter().take(chunk.steps.end).skip(chunk.steps.start));
        let (threads, tokens) = (&mut self.multiplier.threads, &chunk.tokens);
        if chunk.stream.is_empty() || inputs.is_some() {
            self.residual.embed(gguf, &plan.embedding, plan.embedding_scale, tokens, threads)?;
        }
        if let Some(inputs) = inputs {
            self.layer_inputs.embed(gguf, &inputs.table, inputs.table_scale, tokens, threads)?;
            self.project_layer_inputs(inputs);
        } else {
            self.layer_inputs = Residual::default();
        }
        if !chunk.stream.is_empty() {
            self.residual.fill(&chunk.stream, plan.width);
        }
        Ok(())
    }

    /// Goes on with only these tokens, which ascend.
    pub fn keep(&mut self, tokens: &[u32]) {
        self.residual.keep(tokens);
        self.layer_inputs.keep(tokens);
    }
}

impl Pass<'_> {
    /// `memory` is the block's own, or the one that it shares.
    pub fn run(self, block: &Block, memory: &mut Memory, rotations: &mut Rotations) {
        match (block, memory) {
            (Block::Attention(block), Memory::Cache(cache)) => self.attention(block, cache, rotations.of(&block.rope)),
            (Block::LatentAttention(block), Memory::Cache(cache)) => {
                self.latent_attention(block, cache, rotations.of(&block.rope))
            }
            (Block::DeltaNet(block), Memory::States(states)) => self.delta_net(block, states),
            (Block::FeedForward(block), _) => self.feed_forward(block),
            (Block::Experts(block), _) => self.experts(block),
            (Block::LayerInput(block), _) => self.layer_input(block),
            _ => unreachable!("each block has its kind of memory"),
        }
    }
}
