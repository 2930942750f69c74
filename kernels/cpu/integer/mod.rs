//! Products of quantised weights and inputs rounded to 8 bits.

/// A loop of up to four rounds, written out, so that the shifts of a format's decoder become constants.
macro_rules! unrolled {
    ($round:ident < $rounds:expr => $body:block) => {
        unrolled!(0 1 2 3: $round < $rounds => $body)
    };
    ($($value:literal)*: $round:ident < $rounds:expr => $body:block) => {
        $(let $round: usize = $value; if $round < $rounds $body)*
    };
}

mod input;
mod source;
mod tile;

use std::marker::PhantomData;

use bytemuck::Zeroable;

use super::Product;
use super::block::{Bytes, Quantised, interleave};
use super::vector::{CACHE_LINE, Dot, Floats, LANES, TILE, Words};
use source::{Packed, Panel};
use tile::tile;

/// The most inputs that share a scale. Half a large block rounds more finely than a whole one, for 1% of the speed.
const LONGEST_SPAN: usize = 128;

/// The sizes that follow from a format.
trait Sizes: Quantised {
    const BLOCK: usize = Self::FORMAT.block_values();
    const BLOCK_BYTES: usize = Self::FORMAT.block_bytes();
    const SPAN: usize = if Self::BLOCK > LONGEST_SPAN { LONGEST_SPAN } else { Self::BLOCK };
    const SPANS: usize = Self::BLOCK / Self::SPAN;
    const GROUPS: usize = Self::BLOCK / Self::GROUP;
    /// A group's share of a strip.
    const GROUP_BYTES: usize = (Self::BLOCK_BYTES * LANES).div_ceil(Self::GROUPS);
    /// The prefetches for each group of a panel, by which four passes fetch a strip.
    const FETCHES: usize = Self::GROUP_BYTES.div_ceil(4 * CACHE_LINE);
    /// The words of four codes, or of four inputs, in a group.
    const QUADS: usize = Self::GROUP / 4;
    const SPAN_WORDS: usize = 1 + Self::SPAN / Self::GROUP * (1 + Self::QUADS);
    /// The vectors of a decoded group: its codes, its scale and any minimum.
    const PANEL_VECTORS: usize = Self::QUADS + 1 + Self::ZERO.is_none() as usize;
}

impl<F: Quantised> Sizes for F {}

pub struct IntegerProduct<F, D>(PhantomData<fn(F, D)>);

impl<F, D> IntegerProduct<F, D> {
    pub const KERNEL: Self = Self(PhantomData);
}

impl<F: Quantised, D: Dot> Product for IntegerProduct<F, D> {
    fn interleave(&self, rows: &[u8], strip: &mut [Bytes]) {
        let row_bytes = strip.len();
        for (index, block) in strip.chunks_exact_mut(F::BLOCK_BYTES).enumerate() {
            interleave::<F>(&rows[index * F::BLOCK_BYTES..], row_bytes, block);
        }
    }

    fn encoded_words(&self, columns: usize) -> usize {
        input::words::<F>(columns)
    }

    fn encode(&self, input: &[Floats], encoded: &mut [u32]) {
        input::encode::<F>(input, encoded);
    }

    fn uses_panel(&self, inputs: usize) -> bool {
        inputs.div_ceil(TILE) >= F::PANEL_FROM
    }

    fn multiply(&self, strip: &[Bytes], inputs: &[u32], panel: &mut Vec<Words>, outputs: &mut [Floats]) {
        let (packed, count) = (Packed::<F>::new(strip), outputs.len());
        outputs.fill(Floats::zeroed());
        let tiles = inputs.chunks(inputs.len() / count * TILE).zip(outputs.chunks_mut(TILE));
        if self.uses_panel(count) {
            let mut panel = Panel::decode(&packed, tiles.len(), panel);
            for (inputs, outputs) in tiles {
                tile::<F, D>(&panel, inputs, outputs);
                panel.end_pass();
            }
        } else {
            tiles.for_each(|(inputs, outputs)| tile::<F, D>(&packed, inputs, outputs));
        }
    }
}
