//! A matrix times one token (see `kernels/cuda/weights/matvec.cuh`).

use anyhow::Result;

use super::{Pass, Routing};
use crate::driver::Address;
use crate::kernels::Kernel;
use crate::model::{Activation, Norm, Router, Segment, Weights};

/// The shared memory that an item's sums take.
const ITEM_BYTES: usize = 64;
/// Items in a block: the kernel can number up to the first, and past the second would crowd out its successor.
const MAX_ITEMS: usize = 1023;
const ENOUGH_ITEMS: usize = 384;
/// The shared memory that an item's signals take in a ring.
const SIGNAL_BYTES: usize = 16;
/// A ring takes what is left of this, so that the next kernel's fits beside it, but at least some slots.
const HALF_SM_BYTES: usize = 104 << 10;
const LEAST_SLOTS: usize = 3;

#[derive(Clone, Copy)]
pub enum Input {
    /// Floats, under this norm.
    Normed(Address, Norm),
    /// Activations.
    Ready(Address),
}

#[derive(Clone, Copy)]
pub enum Output {
    Store(Address),
    /// Added to the residual stream.
    Add,
    /// Activations, with this stride between experts.
    Gated(Address, usize, Activation),
}

#[repr(C)]
struct Arguments {
    tiles: Address,
    input: Address,
    output: Address,
    bias: Address,
    routing: Routing,
    norm: Norm,
    activation: Activation,
    row_tiles: u32,
    column_tiles: u32,
    ending: u32,
    input_stride: u32,
    parts: u32,
    output_stride: u32,
    sibling: u32,
    ring_at: u32,
    ring_slots: u32,
    in_flight: u32,
    lead: u32,
}

/// How a block's shared memory may be spent: on the input, then on sums, then on a ring of weights if there is one.
struct Budget {
    input_bytes: usize,
    /// The norm's f32 values, which the sums later replace.
    stash_bytes: usize,
    chunk_bytes: usize,
    items_per_row: usize,
    /// The most rows of tiles that a block may take; 0 if not even one fits.
    rows: usize,
}

struct Layout {
    ring_at: usize,
    ring_slots: usize,
    bytes: usize,
}

impl Budget {
    fn new(kernel: &Kernel, weights: &Weights, normed: bool, parts: usize) -> Self {
        // Halves, and a float for the sum of each 16.
        let input_bytes = parts * weights.stride() * 9 / 4;
        let stash_bytes = if normed { 4 * weights.stride() } else { 0 };
        let chunk_bytes = kernel.shape.rows as usize;
        let items_per_row = parts * weights.column_tiles() * kernel.shape.tokens as usize;
        let ring_bytes = if chunk_bytes > 0 { LEAST_SLOTS * chunk_bytes + MAX_ITEMS * SIGNAL_BYTES } else { 0 };
        let room = (kernel.shape.shared_bytes as usize).saturating_sub(input_bytes + ring_bytes);
        let items = (room / ITEM_BYTES).min(MAX_ITEMS).min(crate::knob("ITEMS", ENOUGH_ITEMS).max(items_per_row));
        let rows = if stash_bytes <= room { items / items_per_row } else { 0 };
        Self { input_bytes, stash_bytes, chunk_bytes, items_per_row, rows }
    }

    fn layout(&self, rows: usize) -> Layout {
        let items = rows * self.items_per_row;
        let ring_at = (self.input_bytes + self.stash_bytes.max(items * ITEM_BYTES)).next_multiple_of(128);
        if self.chunk_bytes == 0 {
            return Layout { ring_at, ring_slots: 0, bytes: ring_at };
        }
        let fixed = ring_at + items * SIGNAL_BYTES;
        let ring_slots = ((crate::knob("HALF_SM", HALF_SM_BYTES >> 10) << 10).saturating_sub(fixed) / self.chunk_bytes)
            .max(LEAST_SLOTS);
        Layout { ring_at, ring_slots, bytes: fixed + ring_slots * self.chunk_bytes }
    }
}

impl Pass<'_> {
    /// Whether every input of the model fits a block's shared memory. Very wide models on old cards do not.
    pub(super) fn matvecs_fit(&self) -> Result<bool> {
        for (weights, normed, parts) in self.model.products() {
            for segment in &weights.segments {
                if Budget::new(self.matvec_kernel(segment)?, weights, normed, parts).rows == 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn matvec_kernel(&self, segment: &Segment) -> Result<&Kernel> {
        self.kernels.get(&format!("matvec_{}", segment.format))
    }

    /// With a router, `weights` is a stack, of which the scores in `scratch.scores` choose. The chosen share a normed
    /// input; or each has its own activations, and their results are weighed and summed.
    pub(super) fn matvec(
        &self,
        weights: &Weights,
        input: Input,
        output: Output,
        router: Option<&Router>,
    ) -> Result<()> {
        let used = router.map_or(weights.heads, |router| router.used);
        let (input, norm, normed) = match input {
            Input::Normed(floats, norm) => (floats, norm, true),
            Input::Ready(activations) => (activations, Norm::default(), false),
        };
        let parts = if normed || router.is_none() { 1 } else { used };
        let (ending, output, output_stride, activation) = match output {
            Output::Store(sums) => (0, sums, weights.rows(), Activation::SILU),
            Output::Add => (1, self.scratch.residual, 0, Activation::SILU),
            Output::Gated(activations, stride, activation) => (2, activations, stride, activation),
        };
        for (index, segment) in weights.segments.iter().enumerate() {
            let kernel = self.matvec_kernel(segment)?;
            let budget = Budget::new(kernel, weights, normed, parts);
            // Whole waves of one block for each SM.
            let wave = (self.device.multiprocessors * parts / used).max(1);
            let blocks = segment.row_tiles.div_ceil(budget.rows).next_multiple_of(wave).min(segment.row_tiles);
            let layout = budget.layout(segment.row_tiles.div_ceil(blocks));
            let arguments = Arguments {
                tiles: segment.tiles,
                input,
                output: output + 4 * segment.first_row as Address,
                bias: segment.bias,
                routing: router.map(|router| self.routing(router)).unwrap_or_default(),
                norm,
                activation,
                row_tiles: segment.row_tiles as u32,
                column_tiles: weights.column_tiles() as u32,
                ending,
                input_stride: if weights.heads > 1 { weights.stride() as u32 / if normed { 4 } else { 8 } } else { 0 },
                parts: parts as u32,
                output_stride: output_stride as u32,
                sibling: (self.beside || index > 0).into(),
                ring_at: layout.ring_at as u32,
                ring_slots: layout.ring_slots as u32,
                in_flight: crate::knob("FLIGHT", 2) as u32,
                lead: crate::knob("LEAD", 8) as u32,
            };
            kernel.launch_with_shared(self.stream, [blocks, used / parts, 1], layout.bytes, &arguments)?;
        }
        Ok(())
    }
}
