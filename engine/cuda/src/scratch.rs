//! The buffers that a pass works in: on the card, and in host memory that kernels reach.

use anyhow::Result;
use kiln_abi::{Candidate, MAX_TOP};
use kiln_model::{Capacity, Chunk};

use crate::arena::Arena;
use crate::driver::{Address, Device, HostMemory};
use crate::kernels::Kernels;
use crate::model::{Attention, Mlp, Model};

/// The most tokens in a matmul's block, and the most queries in a decode attention's.
const MAX_BLOCK_TOKENS: usize = 128;
const MAX_BLOCK_QUERIES: usize = 8;
/// Room for splits of a matmul, in tokens.
const SPLIT_TOKENS: usize = 1024;

/// Rows of activations are f16, and rows of sums f32. Each buffer has room for the step that needs the most.
pub struct Scratch {
    pub capacity: Capacity,
    pub places: Address,
    pub residual: Address,
    pub normed: Address,
    /// What the latest matrix gave, and how many values fit.
    pub sums: Address,
    pub sums_room: usize,
    pub queries: Address,
    pub attended: Address,
    /// For decode attention that is split over at most `split_blocks` blocks.
    pub partials: Address,
    pub arrivals: Address,
    pub split_blocks: usize,
    pub inner: Address,
    pub scores: Address,
    pub picks: Address,
    pub shares: Address,
    pub block_experts: Address,
    pub block_rows: Address,
}

impl Scratch {
    pub fn place(model: &Model, capacity: Capacity, device: &Device, arena: &mut Arena) -> Self {
        let attention = |size: fn(&Attention) -> usize| model.attentions().map(size).max().unwrap_or(0);
        let mlp = |size: fn(&Mlp) -> usize| model.mlps().map(size).max().unwrap_or(0);
        let (tokens, stride) = (capacity.tokens, model.output.stride());
        let picks = tokens * mlp(|mlp| mlp.router.as_ref().map_or(0, |router| router.used));
        let experts = mlp(|mlp| mlp.router.as_ref().map_or(0, |router| router.experts));
        let split_blocks = 2 * device.multiprocessors;

        let splittable = attention(|step| step.inputs.rows().max(step.output.rows()));
        let unsplit = mlp(|mlp| mlp.used() * mlp.down.rows().max(if mlp.inputs.gated { 0 } else { mlp.inputs.rows() }));
        let sums_room = (tokens.max(SPLIT_TOKENS.min(16 * tokens)) * splittable)
            .max(tokens * unsplit)
            .max(capacity.outputs * model.output.rows());
        let partial = attention(|step| step.padded_size + 4);
        Self {
            places: arena.reserve("places", 8 * tokens),
            residual: arena.reserve("residual", 4 * tokens * stride),
            normed: arena.reserve("normed", 2 * tokens * stride),
            sums: arena.reserve("sums", 4 * sums_room),
            queries: arena.reserve("queries", 2 * tokens * attention(|step| step.heads * step.padded_size)),
            attended: arena.reserve("attended", 2 * tokens * attention(|step| step.output.stride())),
            partials: arena.reserve("partials", 4 * split_blocks * MAX_BLOCK_QUERIES * partial),
            arrivals: arena.reserve("arrivals", 4 * split_blocks),
            inner: arena.reserve("inner", 2 * tokens * mlp(|mlp| mlp.used() * mlp.down.stride())),
            scores: arena
                .reserve("scores", 4 * tokens * mlp(|mlp| mlp.router.as_ref().map_or(0, |r| r.weights.rows()))),
            picks: arena.reserve("picks", 4 * picks),
            shares: arena.reserve("shares", 4 * picks),
            block_experts: arena.reserve("block_experts", 4 * picks),
            block_rows: arena.reserve("block_rows", 4 * (picks + experts * MAX_BLOCK_TOKENS)),
            capacity,
            sums_room,
            split_blocks,
        }
    }
}

/// A chunk's inputs and its best candidates. Kernels reach them directly, so a decode step needs no copy.
pub struct Exchange {
    /// Each token's sequence, position and id, padded.
    pub tokens: HostMemory<[u32; 4]>,
    pub outputs: HostMemory<u32>,
    /// By row, then by stretch of the vocabulary: a token and the bits of its logit.
    pub best: HostMemory<[u32; 2]>,
    pub stretches: usize,
    stretch: usize,
    vocabulary: usize,
}

impl Exchange {
    pub fn new(model: &Model, capacity: Capacity, kernels: &Kernels) -> Result<Self> {
        let stretch = kernels.get("top")?.shape.rows as usize;
        let stretches = model.vocabulary.div_ceil(stretch);
        Ok(Self {
            tokens: HostMemory::new(capacity.tokens)?,
            outputs: HostMemory::new(capacity.outputs)?,
            best: HostMemory::new(capacity.outputs * stretches * MAX_TOP as usize)?,
            vocabulary: model.vocabulary,
            stretches,
            stretch,
        })
    }

    pub fn post(&mut self, chunk: &Chunk) {
        for ((slot, &id), (sequence, position)) in
            self.tokens.get_mut().iter_mut().zip(&chunk.tokens).zip(chunk.places())
        {
            *slot = [sequence, position, id, 0];
        }
        self.outputs.get_mut()[..chunk.outputs.len()].copy_from_slice(&chunk.outputs);
    }

    /// The best `top` of each stretch of a row. The last stretch may have fewer.
    pub fn candidates(&self, row: usize, top: usize) -> impl Iterator<Item = Candidate> {
        let whole = self.stretches - 1;
        let count = whole * top + top.min(self.vocabulary - whole * self.stretch);
        let entries = &self.best.get()[row * self.stretches * top..][..count];
        entries.iter().map(|&[token, bits]| Candidate { token, logit: f32::from_bits(bits) })
    }
}
