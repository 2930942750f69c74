//! Launches the kernels for one chunk.
//!
//! Each kind of block is written once, over the products of `lane.rs`. It takes the parts that the step before it left
//! to be added to the residual stream, and returns its own.

mod attention;
mod chain;
mod cut;
mod delta_net;
mod few;
mod heads;
mod lane;
mod layer_input;
mod matmul;
mod matvec;
mod network;
mod paging;
mod stream;
mod tail;
mod top;

use anyhow::Result;
use kiln_abi::Span;
use kiln_model::Chunk;

use crate::driver::{Address, Device};
use crate::exchange::Exchange;
use crate::kernels::Kernels;
use crate::model::{Block, Model, Norm, Post, Step, Weights};
use crate::scratch::Scratch;
pub use chain::Chain;
use lane::{Lane, Output};
use network::Routing;
use stream::Parts;

#[derive(Clone, Copy)]
pub struct Pass<'a> {
    cuda: &'a crate::Cuda,
    device: &'a Device,
    kernels: &'a Kernels,
    model: &'a Model,
    scratch: &'a Scratch,
    exchange: &'a Exchange,
    chunk: &'a Chunk,
    lane: Lane,
    /// Whether a matvec may run beside the kernel before it, as neither touches what the other writes.
    beside: bool,
}

/// Tokens that one launch serves, where each needs its own sequence's past.
enum Run {
    /// Two or more of one sequence.
    Prompt(Span),
    /// One each of this many sequences.
    Steps(usize),
}

#[repr(C)]
struct EmbedArguments {
    tiles: Address,
    tokens: Address,
    places: Address,
    rows: Address,
}

impl<'a> Pass<'a> {
    pub fn new(cuda: &'a crate::Cuda, chunk: &'a Chunk) -> Result<Self> {
        let crate::Cuda { device, kernels, model, scratch, exchange, .. } = cuda;
        let pass = Self { cuda, device, kernels, model, scratch, exchange, chunk, lane: Lane::Batch, beside: false };
        Ok(Self { lane: pass.lane_for(pass.tokens())?, ..pass })
    }

    /// Leaves the wanted rows' logits in `scratch.sums`, and if `top` is not 0 their best in the exchange. Steps
    /// that do not end the model leave the residual stream.
    pub fn launch(&self, top: usize) -> Result<()> {
        if self.chunk.steps.start == 0 {
            self.embed()?;
        }
        let (remembering, rest) = self.model.split_steps(&self.chunk.steps);
        let pending = self.steps(remembering, Parts::NONE)?;
        if self.chunk.steps.end <= self.model.steps.len() {
            self.complete_stream(self.steps(rest, pending)?)?;
        } else if !self.chunk.outputs.is_empty() {
            self.finish(rest, pending, top)?;
        }
        self.launch_chain()
    }

    fn embed(&self) -> Result<()> {
        self.look_up(&self.model.embedding, self.exchange.tokens.address(), self.scratch.residual)?;
        if self.model.embedding_scale != 1.0 {
            self.settle(Parts::NONE, None, Some(Post { norm: Norm::default(), scale: self.model.embedding_scale }))?;
        }
        self.make_layer_inputs()
    }

    fn steps(&self, steps: &[Step], pending: Parts) -> Result<Parts> {
        steps.iter().try_fold(pending, |pending, step| self.step(step, pending))
    }

    fn step(&self, step: &Step, pending: Parts) -> Result<Parts> {
        if let Some(uploader) = self.cuda.uploader.as_ref().filter(|_| !step.streamed.is_empty()) {
            // The card works on in the other berth meanwhile, and is done with it before the next step fills that.
            let stream = self.stream()?;
            uploader.run(&step.streamed, &self.cuda.gguf, self.device, self.kernels)?;
            stream.synchronize()?;
        }
        match &step.block {
            Block::Attention(block) => self.attention(block, pending, step.post),
            Block::LatentAttention(block) => self.latent_attention(block, pending, step.post),
            Block::DeltaNet(block) => self.delta_net(block, pending, step.post),
            Block::FeedForward(block) => self.feed_forward(block, pending, step.post),
            Block::Experts(block) => self.experts(block, pending, step.post),
            Block::LayerInput(block) => self.layer_input(block, pending, step.post),
        }
    }

    fn tokens(&self) -> usize {
        self.chunk.tokens.len()
    }

    /// Each run, and the index of its first token.
    fn runs(&self) -> impl Iterator<Item = (Run, u32)> {
        self.chunk.spans.chunk_by(|a, b| a.length == 1 && b.length == 1).scan(0, |next, spans| {
            let run = if spans[0].length > 1 { Run::Prompt(spans[0]) } else { Run::Steps(spans.len()) };
            Some((run, std::mem::replace(next, *next + spans.iter().map(|span| span.length).sum::<u32>())))
        })
    }

    /// Decodes each token's row of `table` into `rows`, and brings the tokens' places to the card.
    fn look_up(&self, table: &Weights, tokens: Address, rows: Address) -> Result<()> {
        let segment = &table.segments[0];
        let arguments = EmbedArguments { tiles: segment.tiles, tokens, places: self.scratch.places, rows };
        let grid = [self.tokens(), table.column_tiles(), 1];
        self.kernels.get(&format!("embed_{}", segment.format))?.launch(self.stream()?, grid, &arguments)
    }

    fn predict(&self, pending: Parts, top: usize) -> Result<()> {
        let (norm, rows) = (self.model.output_norm, self.chunk.outputs.len());
        let input =
            if rows == self.tokens() { self.stream_input(norm, pending) } else { self.normalize_wanted(norm, pending) };
        let head = Self { lane: self.lane_for(rows)?, ..*self };
        head.multiply_rows(rows, &self.model.output, input?, Output::Store(self.scratch.sums))?;
        if top > 0 { self.top(top) } else { Ok(()) }
    }
}

/// The address of a float in a row that starts at `row`.
fn float_at(row: Address, index: usize) -> Address {
    row + (index * size_of::<f32>()) as Address
}
