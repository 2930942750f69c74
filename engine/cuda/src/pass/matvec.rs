//! A matrix times one token (see `kernels/cuda/weights/phase.cuh`).

use anyhow::Result;
use kiln_gguf::Format;

use super::chain::Jobs;
use super::{Pass, Routing};
use crate::driver::Address;
use crate::model::{Activation, Norm, Router, Weights};

/// The shared memory that an item's sums take.
const ITEM_BYTES: usize = 64;
/// Items in a unit: the kernel can take up to the first, and past the second their sums would crowd out weights.
const MAX_ITEMS: usize = 512;
const ENOUGH_ITEMS: usize = 384;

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
struct Phase {
    tiles: Address,
    input: Address,
    output: Address,
    bias: Address,
    routing: Routing,
    norm: Norm,
    activation: Activation,
    format: u32,
    row_tiles: u32,
    columns: u32,
    items_per_row: u32,
    item_bytes: u32,
    units_per_matrix: u32,
    parts: u32,
    input_stride: u32,
    output_stride: u32,
    ending: u32,
    waits: u32,
    chooses: u32,
    padding: u32,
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
    fn new(pass: &Pass, format: Format, weights: &Weights, normed: bool, parts: usize) -> Result<Self> {
        // Halves, and a float for the sum of each 16.
        let input_bytes = parts * weights.stride() * 9 / 4;
        let stash_bytes = if normed { 4 * weights.stride() } else { 0 };
        let items = parts * weights.column_tiles() * pass.items_of(format)?.per_tile;
        let shared_bytes = match &pass.cuda.chain {
            Some(chain) => chain.max_work_bytes,
            None => pass.kernels.get(&format!("matvec_{format}"))?.shape.shared_bytes as usize,
        };
        let room = shared_bytes.saturating_sub(input_bytes);
        let most_items = (room / ITEM_BYTES).min(MAX_ITEMS).min(ENOUGH_ITEMS.max(items));
        Ok(Self { input_bytes, stash_bytes, items, rows: if stash_bytes <= room { most_items / items } else { 0 } })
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
                if Budget::new(self, segment.format, weights, normed, parts)?.rows == 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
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
        let side_by_side =
            (weights.segments.len() > 1 && matrices == 1).then(|| self.side_by_side(weights, 1)).flatten();
        let mut first_block = 0;
        for (index, segment) in weights.segments.iter().enumerate() {
            let (budget, items) =
                (Budget::new(self, segment.format, weights, normed, parts)?, self.items_of(segment.format)?);
            // Whole waves of one unit for each SM.
            let wave = match side_by_side {
                Some(rows) if self.cuda.chain.is_some() => segment.row_tiles.div_ceil(rows),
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
                format: items.format,
                row_tiles: segment.row_tiles as u32,
                columns: weights.stride() as u32,
                items_per_row: (budget.items / parts) as u32,
                item_bytes: items.bytes,
                units_per_matrix: units as u32,
                parts: parts as u32,
                input_stride: if weights.heads > 1 { weights.stride() as u32 / if normed { 4 } else { 8 } } else { 0 },
                output_stride: output_stride as u32,
                ending,
                waits: (!self.beside && index == 0).into(),
                chooses: router.is_some().into(),
                padding: 0,
            };
            let work_bytes = budget.bytes(segment.row_tiles.div_ceil(units));
            let jobs = Jobs { grid: [units * matrices, 1, 1], first_block, waits: phase.waits == 1, work_bytes };
            self.start_phase(segment.format, jobs, phase)?;
            first_block = (first_block + units * matrices) % self.device.multiprocessors;
        }
        Ok(())
    }

    fn start_phase(&self, format: Format, jobs: Jobs, mut phase: Phase) -> Result<()> {
        let Some(chain) = &self.cuda.chain else {
            let kernel = self.kernels.get(&format!("matvec_{format}"))?;
            return kernel.launch_with_shared(self.stream()?, jobs.grid, jobs.work_bytes, &phase);
        };
        // The experts' later matrices, and later segments, can use the choice that their first made.
        let is_later = phase.norm == Norm::default() || !jobs.waits;
        phase.chooses &= u32::from(!(is_later && chain.follows_choice::<Phase>()));
        self.add_step(chain, "times_one", jobs, phase)?;
        if phase.chooses == 1 {
            chain.note_choice();
        }
        Ok(())
    }

    /// For several segments, the fewest rows of tiles in a unit with which each SM has only one, if `splits` of them
    /// share those rows.
    pub(super) fn side_by_side(&self, weights: &Weights, splits: usize) -> Option<usize> {
        let units =
            |rows: usize| weights.segments.iter().map(|segment| segment.row_tiles.div_ceil(rows)).sum::<usize>();
        (1..=weights.rows()).find(|&rows| units(rows) * splits <= self.device.multiprocessors)
    }
}
