//! A matrix times many tokens (see `kernels/cuda/weights/matmul.cuh`), and the choice of its kernel and splits.

use anyhow::{Context, Result};
use kiln_cubin::Shape;

use super::{Parts, Pass};
use crate::driver::Address;
use crate::model::{Activation, TILE_ROWS, Weights};

const SLICE_COLUMNS: usize = 64;
const MAX_SPLITS: usize = 8;

#[derive(Clone, Copy)]
pub enum Tokens {
    Dense(usize),
    /// Picks of experts, as `scratch.block_rows` has them, of which `per_input` share a row of input.
    Routed {
        groups: Groups,
        per_input: usize,
    },
}

/// How picks are sorted into blocks.
#[derive(Clone, Copy)]
pub struct Groups {
    pub picks: usize,
    pub block_size: usize,
    /// At most.
    pub blocks: usize,
}

#[derive(Clone, Copy)]
pub enum Output {
    Store(Address),
    /// To `scratch.sums`, in as many parts as are fastest.
    Parts,
    /// Likewise, but an unsplit matmul or a matvec adds to the residual stream, and leaves no parts.
    PartsOrStream,
    /// Activations, with this stride.
    Gated(Address, usize, Activation),
}

#[repr(C)]
struct Arguments {
    tiles: Address,
    input: Address,
    output: Address,
    bias: Address,
    block_experts: Address,
    block_rows: Address,
    activation: Activation,
    row_tiles: u32,
    column_tiles: u32,
    slices: u32,
    tokens: u32,
    outputs_per_input: u32,
    output_stride: u32,
    split_stride: u32,
    ending: u32,
    sibling: u32,
    heads: u32,
}

/// How many ways to split the columns, up to `most`, so that a matmul with few blocks still fills the card.
fn best_splits(shape: Shape, rows: usize, slices: usize, tokens: usize, most: usize, multiprocessors: usize) -> usize {
    let blocks = rows.div_ceil(shape.rows as usize) * tokens.div_ceil(shape.tokens as usize);
    // In cycles of an SM, roughly as on an H100. An SM needs several small blocks to be busy.
    let cycles = |&splits: &usize| {
        let turns = (blocks * splits).div_ceil(multiprocessors).max(128 / shape.tokens as usize);
        let per_slice = shape.rows as usize * slice_cost(shape) / 40;
        let adding = splits * tokens * rows / (2 * multiprocessors);
        turns * (slices.div_ceil(splits) + 4) * per_slice + adding
    };
    (1..=most.min(slices).min(MAX_SPLITS)).min_by_key(cycles).unwrap_or(1)
}

/// What a row's slice costs a block: decoding it takes about as long as multiplying it by 64 tokens.
fn slice_cost(shape: Shape) -> usize {
    64 + shape.tokens as usize
}

impl Pass<'_> {
    pub(super) fn matmul(&self, weights: &Weights, input: Address, tokens: Tokens, output: Output) -> Result<Parts> {
        let (rows, slices) = (weights.rows(), weights.columns.div_ceil(SLICE_COLUMNS));
        let (count, blocks, block_size, splits, per_input) = match tokens {
            Tokens::Routed { groups, per_input } => (groups.picks, groups.blocks, groups.block_size, 1, per_input),
            Tokens::Dense(tokens) => {
                if let Some(parts) = self.times_few(weights, input, tokens, output)? {
                    return Ok(parts);
                }
                let room = self.most_splits(output, tokens * rows);
                let shape = self.block_for(weights, tokens)?;
                let splits = best_splits(shape, rows, slices, tokens, room, self.device.multiprocessors);
                let block_size = shape.tokens as usize;
                (tokens, tokens.div_ceil(block_size) * weights.heads, block_size, splits, 1)
            }
        };
        let adds = matches!(output, Output::PartsOrStream) && splits == 1;
        let (output, output_stride, activation) = if adds {
            (self.scratch.residual, self.residual().stride, Activation::SILU)
        } else {
            self.destination(output, rows)
        };
        let routed = |table| if matches!(tokens, Tokens::Routed { .. }) { table } else { 0 };
        for (index, segment) in weights.segments.iter().enumerate() {
            let kernel = self.kernels.get(&format!("matmul_{}_{block_size}", segment.format))?;
            let arguments = Arguments {
                tiles: segment.tiles,
                input,
                output: output + 4 * segment.first_row as Address,
                bias: segment.bias,
                block_experts: routed(self.scratch.block_experts),
                block_rows: routed(self.scratch.block_rows),
                activation,
                row_tiles: segment.row_tiles as u32,
                column_tiles: weights.column_tiles() as u32,
                slices: slices as u32,
                tokens: count as u32,
                outputs_per_input: per_input as u32,
                output_stride: output_stride as u32,
                split_stride: (count * rows) as u32,
                ending: if weights.gated { 2 } else { adds.into() },
                sibling: (index > 0).into(),
                heads: weights.heads as u32,
            };
            let row_blocks = (segment.row_tiles * TILE_ROWS).div_ceil(kernel.shape.rows as usize);
            kernel.launch(self.stream()?, [blocks, row_blocks, splits], &arguments)?;
        }
        Ok(if adds { Parts::NONE } else { Parts::new(output, splits, count * rows, rows) })
    }

    /// Into how many parts a result of `values` values may be split.
    pub(super) fn most_splits(&self, output: Output, values: usize) -> usize {
        if matches!(output, Output::Parts | Output::PartsOrStream) { self.scratch.sums_room / values } else { 1 }
    }

    /// Where the result of a matrix of `rows` rows starts, its stride, and what gates it.
    pub(super) fn destination(&self, output: Output, rows: usize) -> (Address, usize, Activation) {
        match output {
            Output::Store(sums) => (sums, rows, Activation::SILU),
            Output::Parts | Output::PartsOrStream => (self.scratch.sums, rows, Activation::SILU),
            Output::Gated(activations, stride, activation) => (activations, stride, activation),
        }
    }

    /// The blocks for `picks` picks among `experts` matrices like `weights`.
    pub(super) fn groups(&self, weights: &Weights, picks: usize, experts: usize) -> Result<Groups> {
        let busy = experts.min(picks);
        // Experts are chosen unevenly.
        let block_size = self.block_for(weights, (picks * 5).div_ceil(busy * 4))?.tokens as usize;
        Ok(Groups { picks, block_size, blocks: busy + (picks - busy) / block_size })
    }

    /// The block that wastes least on `tokens`. The card has no say, so that smoke reaches the same kernels on any.
    fn block_for(&self, weights: &Weights, tokens: usize) -> Result<Shape> {
        let shapes = self.kernels.family(format!("matmul_{}_", weights.segments[0].format)).map(|kernel| kernel.shape);
        let cost = |shape: &Shape| tokens.div_ceil(shape.tokens as usize) * slice_cost(*shape);
        shapes.min_by_key(cost).context("the variant has no matmul")
    }
}
