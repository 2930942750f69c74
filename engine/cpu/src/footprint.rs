//! The memory that a share of a model comes to take, once its caches are full and it has run a whole chunk.

use std::collections::HashMap;

use kiln_abi::{Footprint, Options};
use kiln_model::Plan;
use kiln_model::plan::{Block, Experts, FeedForward, Matrix};

use crate::blocks::Memory;
use crate::chunk_tokens;
use crate::kernels::LANES;
use crate::weights::strip_count;

pub fn of(plan: &Plan, options: &Options) -> Footprint {
    let strips = |matrix: &Matrix| matrix.stack() * strip_count(matrix) * LANES * matrix.tensor.row_bytes();
    let weights: HashMap<_, _> =
        plan.matrices_in(options.share).map(|matrix| (&matrix.tensor.name, strips(matrix))).collect();
    let blocks = || plan.held(options.share).map(|(_, step)| &step.block);
    let caches: usize = blocks().map(|block| Memory::bytes(block, chunk_tokens(plan), options)).sum();
    let tokens = chunk_tokens(plan).min(options.context as usize * options.sequences as usize);
    let floats = 2 * plan.width + blocks().map(working_floats).max().unwrap_or(0);
    Footprint {
        weights: weights.values().sum::<usize>() as u64,
        caches: caches as u64,
        scratch: (tokens * floats * size_of::<f32>()) as u64,
        pinned: 0,
    }
}

/// About what a block keeps of each token while it runs: its matrices' outputs, and a byte for each of their inputs.
fn working_floats(block: &Block) -> usize {
    let of = |matrix: &Matrix| matrix.rows() + matrix.columns() / 4;
    match block {
        Block::FeedForward(FeedForward { mlp, .. }) => of(&mlp.gate) + of(&mlp.down),
        Block::Experts(Experts { mlp, router, .. }) => router.used * (of(&mlp.gate) + of(&mlp.down)),
        _ => block.matrices().into_iter().map(|matrix| matrix.stack() * of(matrix)).sum(),
    }
}
