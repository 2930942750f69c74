//! A matrix times a few tokens, as a step of a chain (see `kernels/cuda/chain/few.cuh`).

use anyhow::Result;

use super::chain::Jobs;
use super::matmul::Output;
use super::{Parts, Pass};
use crate::driver::Address;
use crate::model::{Activation, TILE_COLUMNS, Weights};

/// The shared memory that an item's sums take, and that a token's input takes beyond its halves.
const ITEM_BYTES: usize = 512;
const PADDING_BYTES: usize = 16;
/// Wider inputs are split where they can be, since they would crowd out weights.
const ENOUGH_COLUMN_TILES: usize = 16;

#[repr(C)]
struct Arguments {
    tiles: Address,
    input: Address,
    output: Address,
    bias: Address,
    activation: Activation,
    format: u32,
    item_bytes: u32,
    tile_items: u32,
    row_tiles: u32,
    column_tiles: u32,
    tokens: u32,
    output_stride: u32,
    split_stride: u32,
    gated: u32,
}

impl Pass<'_> {
    /// As `matmul` does for dense tokens, unless the chain cannot take these.
    pub(super) fn times_few(
        &self,
        weights: &Weights,
        input: Address,
        tokens: usize,
        output: Output,
    ) -> Result<Option<Parts>> {
        let Some(chain) = self.cuda.chain.as_ref().filter(|chain| tokens <= chain.max_tokens && weights.heads == 1)
        else {
            return Ok(None);
        };
        let (rows, column_tiles) = (weights.rows(), weights.column_tiles());
        let splits = column_tiles.div_ceil(ENOUGH_COLUMN_TILES).min(self.most_splits(output, tokens * rows));
        let (own_tiles, round_items) = (column_tiles.div_ceil(splits), self.kernels.constant("chain_round_items")?);
        let work_bytes = round_items * ITEM_BYTES + chain.max_tokens * (2 * own_tiles * TILE_COLUMNS + PADDING_BYTES);
        let items = weights.segments.iter().map(|segment| self.items_of(segment.format)).collect::<Result<Vec<_>>>()?;
        let fits =
            work_bytes <= chain.max_work_bytes && items.iter().all(|items| own_tiles * items.per_tile <= round_items);
        let Some(share) = self.side_by_side(weights, splits).filter(|_| fits) else { return Ok(None) };

        let (output, output_stride, activation) = self.destination(output, rows);
        let mut first_block = 0;
        for (index, (segment, items)) in weights.segments.iter().zip(items).enumerate() {
            let arguments = Arguments {
                tiles: segment.tiles,
                input,
                output: output + 4 * segment.first_row as Address,
                bias: segment.bias,
                activation,
                format: items.format,
                item_bytes: items.bytes,
                tile_items: items.per_tile as u32,
                row_tiles: segment.row_tiles as u32,
                column_tiles: column_tiles as u32,
                tokens: tokens as u32,
                output_stride: output_stride as u32,
                split_stride: (tokens * rows) as u32,
                gated: weights.gated.into(),
            };
            let grid = [segment.row_tiles.div_ceil(share), splits, 1];
            self.add_step(chain, "times_few", Jobs { grid, first_block, waits: index == 0, work_bytes }, arguments)?;
            first_block += grid[0] * splits;
        }
        Ok(Some(Parts::new(output, splits, tokens * rows, rows)))
    }
}
