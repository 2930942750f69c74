//! A matrix times one token (see `kernels/cuda/weights/phase.cuh`).

use anyhow::Result;
use kiln_gguf::Format;

use super::chain::{LEAST_SLOTS, slot_bytes};
use super::{Pass, Routing};
use crate::driver::Address;
use crate::kernels::Kernel;
use crate::model::{Activation, Norm, Router, Weights};

/// The shared memory that an item's sums take.
const ITEM_BYTES: usize = 64;
/// Items in a unit: the kernel can number up to the first, and past the second their sums would crowd out weights.
const MAX_ITEMS: usize = 1000;
const ENOUGH_ITEMS: usize = 384;
/// The most that a chain's kernel spends on a codebook, which a phase of another format must leave free.
const CODEBOOK_BYTES: usize = 8 << 10;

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
#[derive(Clone, Copy)]
pub struct Phase {
    pub tiles: Address,
    pub input: Address,
    pub output: Address,
    pub bias: Address,
    pub routing: Routing,
    pub norm: Norm,
    pub activation: Activation,
    pub format: u32,
    pub row_tiles: u32,
    pub columns: u32,
    pub items_per_row: u32,
    pub units: u32,
    pub units_per_matrix: u32,
    pub first_block: u32,
    pub parts: u32,
    pub input_stride: u32,
    pub output_stride: u32,
    pub ending: u32,
    pub waits: u32,
    pub chooses: u32,
}

impl Phase {
    pub fn sums_experts(&self) -> bool {
        self.chooses == 1 && self.norm == Norm::default()
    }
}

/// How a unit's shared memory may be spent: on the input, then on sums.
struct Budget {
    input_bytes: usize,
    /// The norm's f32 values, which the sums later replace.
    stash_bytes: usize,
    /// For one row of tiles of all parts.
    items: usize,
    /// The most rows of tiles that a unit may take; 0 if not even one fits.
    rows: usize,
}

impl Budget {
    fn new(kernel: &Kernel, weights: &Weights, normed: bool, parts: usize) -> Self {
        // Halves, and a float for the sum of each 16.
        let input_bytes = parts * weights.stride() * 9 / 4;
        let stash_bytes = if normed { 4 * weights.stride() } else { 0 };
        let items = parts * weights.column_tiles() * kernel.shape.tokens as usize;
        let chain_bytes = if slot_bytes(kernel) > 0 { LEAST_SLOTS * slot_bytes(kernel) + CODEBOOK_BYTES } else { 0 };
        let room = (kernel.shape.shared_bytes as usize).saturating_sub(input_bytes + chain_bytes);
        let most_items = (room / ITEM_BYTES).min(MAX_ITEMS).min(ENOUGH_ITEMS.max(items));
        Self { input_bytes, stash_bytes, items, rows: if stash_bytes <= room { most_items / items } else { 0 } }
    }

    fn bytes(&self, rows: usize) -> usize {
        self.input_bytes + self.stash_bytes.max(rows * self.items * ITEM_BYTES)
    }
}

impl Pass<'_> {
    /// Whether every input of the model fits a block's shared memory. Very wide models on old cards do not.
    pub(super) fn matvecs_fit(&self) -> Result<bool> {
        for (weights, normed, parts) in self.model.products() {
            for segment in &weights.segments {
                if Budget::new(self.matvec_kernel(segment.format)?, weights, normed, parts).rows == 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    pub(super) fn matvec_kernel(&self, format: Format) -> Result<&Kernel> {
        self.kernels.get(&format!("matvec_{format}"))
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
        let (parts, matrices) = if normed || router.is_none() { (1, used) } else { (used, 1) };
        let (ending, output, output_stride, activation) = match output {
            Output::Store(sums) => (0, sums, weights.rows(), Activation::SILU),
            Output::Add => (1, self.scratch.residual, 0, Activation::SILU),
            Output::Gated(activations, stride, activation) => (2, activations, stride, activation),
        };
        let side_by_side = (weights.segments.len() > 1 && matrices == 1).then(|| self.side_by_side(weights)).flatten();
        let mut first_block = 0;
        for (index, segment) in weights.segments.iter().enumerate() {
            let kernel = self.matvec_kernel(segment.format)?;
            let budget = Budget::new(kernel, weights, normed, parts);
            // Whole waves of one unit for each SM.
            let wave = match side_by_side {
                Some(rows) if slot_bytes(kernel) > 0 => segment.row_tiles.div_ceil(rows),
                _ => (self.device.multiprocessors / matrices).max(1),
            };
            let units = segment.row_tiles.div_ceil(budget.rows).next_multiple_of(wave).min(segment.row_tiles);
            let phase = Phase {
                tiles: segment.tiles,
                input,
                output: output + 4 * segment.first_row as Address,
                bias: segment.bias,
                routing: router.map(|router| self.routing(router)).unwrap_or_default(),
                norm,
                activation,
                format: 0,
                row_tiles: segment.row_tiles as u32,
                columns: weights.stride() as u32,
                items_per_row: (budget.items / parts) as u32,
                units: (units * matrices) as u32,
                units_per_matrix: units as u32,
                first_block: first_block as u32,
                parts: parts as u32,
                input_stride: if weights.heads > 1 { weights.stride() as u32 / if normed { 4 } else { 8 } } else { 0 },
                output_stride: output_stride as u32,
                ending,
                waits: (!self.beside && index == 0).into(),
                chooses: router.is_some().into(),
            };
            self.chain(segment.format, phase, budget.bytes(segment.row_tiles.div_ceil(units)))?;
            first_block = (first_block + units * matrices) % self.device.multiprocessors;
        }
        Ok(())
    }

    /// For several segments, the fewest rows of tiles in a unit with which each SM has only one.
    fn side_by_side(&self, weights: &Weights) -> Option<usize> {
        let units =
            |rows: usize| weights.segments.iter().map(|segment| segment.row_tiles.div_ceil(rows)).sum::<usize>();
        (1..=weights.rows()).find(|&rows| units(rows) <= self.device.multiprocessors)
    }
}
