//! Quantised blocks as they lie in memory: one block from each row of a strip, side by side.
//!
//! A block keeps the fields and the size that it has in the file, but each word (or narrower field) is followed by the
//! same word of the strip's other rows. One load therefore fetches a field for every row, and a format's decoder is
//! written as if for one row, with a row in each lane.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use half::f16;
use kiln_gguf::Format;

use super::vector::{Element, Floats, LANES, Words};

/// One byte for each row of a strip: the unit in which strips are measured.
pub type Bytes = [u8; LANES];

/// A format whose weights are `scale * (code - ZERO) - minimum`, with one scale and minimum for a group of codes.
pub trait Quantised: 'static {
    const FORMAT: Format;
    /// The weights in a group.
    const GROUP: usize = 32;
    /// The greatest code.
    const LARGEST: u8;
    /// The code that stands for zero; `None` in formats that have minimums instead.
    const ZERO: Option<u8>;
    /// How many single bytes the block starts with.
    const BYTES: usize = 0;
    /// Where the block's 16-bit fields are. The rest is read as 32-bit words.
    const HALVES: Range<usize>;
    /// Where the block has words of one bit per weight, for [`Block::flags`].
    const FLAGS: Range<usize> = 0..0;
    /// From how many tiles of inputs on it pays to decode a strip once, into a panel, and not once for each tile.
    const PANEL_FROM: usize = 3;

    /// The eight codes from weight `at` on, a byte each.
    fn codes(block: Block, at: usize) -> [Words; 2];

    fn scale(block: Block, group: usize) -> Floats;

    #[inline(always)]
    fn minimum(_block: Block, _group: usize) -> Floats {
        Floats::zeroed()
    }
}

/// The same block of every row of a strip. Offsets are those of the file's block, in bytes.
#[derive(Clone, Copy)]
pub struct Block<'a>(pub &'a [Bytes]);

impl Block<'_> {
    #[inline(always)]
    fn read<T: Pod>(self, offset: usize) -> T {
        pod_read_unaligned(self.0[offset..offset + size_of::<T>() / LANES].as_flattened())
    }

    #[inline(always)]
    pub fn word(self, offset: usize) -> Words {
        self.read(offset)
    }

    #[inline(always)]
    pub fn u8(self, offset: usize) -> Words {
        Words::widen(&std::array::from_fn(|lane| self.0[offset][lane].into()))
    }

    #[inline(always)]
    pub fn u16(self, offset: usize) -> Words {
        Words::widen(&self.read(offset))
    }

    #[inline(always)]
    pub fn f16(self, offset: usize) -> Floats {
        f16::widen(&self.read(offset))
    }

    /// Element `index` of the array of `width`-bit numbers at `offset`.
    #[inline(always)]
    pub fn element(self, offset: usize, width: usize, index: usize) -> Words {
        (self.word(offset + index * width / 32 * 4) >> (index * width % 32)) & ((1 << width) - 1)
    }

    /// Field `field` of `width` bits from each of the four bytes at `offset`, moved to start at bit `to` of its byte.
    #[inline(always)]
    pub fn fields(self, offset: usize, width: usize, field: usize, to: usize) -> Words {
        ((self.word(offset) >> (field * width)) & (((1 << width) - 1) * 0x0101_0101)) << to
    }

    /// The bits of four weights from `at` on, in the flags at `offset`, each moved to bit `to` of a byte.
    #[inline(always)]
    pub fn flags(self, offset: usize, at: usize, to: usize) -> Words {
        self.fields(offset + at / 32 * 4, 1, at % 32 / 4, to)
    }
}

/// Lays one block of each row side by side. `rows` starts at the block in the first of up to `LANES` rows.
pub fn interleave<F: Quantised>(rows: &[u8], row_bytes: usize, block: &mut [Bytes]) {
    let bytes = F::FORMAT.block_bytes();
    let block = &mut block[..bytes];
    for (lane, row) in rows.chunks(row_bytes).take(LANES).enumerate() {
        fill_lane::<1>(&row[..F::BYTES], lane, block);
        for words in [F::BYTES..F::HALVES.start, F::HALVES.end..bytes] {
            fill_lane::<4>(&row[words.clone()], lane, &mut block[words]);
        }
        fill_lane::<2>(&row[F::HALVES], lane, &mut block[F::HALVES]);
    }
    for flags in block[F::FLAGS].as_chunks_mut::<4>().0 {
        *flags = bytemuck::must_cast(deal_bits(bytemuck::must_cast(*flags)));
    }
}

/// Copies a row's fields of `N` bytes to their places in one lane.
#[inline(always)]
pub fn fill_lane<const N: usize>(row: &[u8], lane: usize, strip: &mut [Bytes]) {
    for (field, lanes) in row.as_chunks::<N>().0.iter().zip(strip.as_chunks_mut::<N>().0) {
        lanes.as_flattened_mut().as_chunks_mut().0[lane] = *field;
    }
}

/// Deals a word's bits to its four bytes in turn, so that one shift and mask gives four consecutive bits a byte each.
fn deal_bits(mut word: Words) -> Words {
    for _ in 0..2 {
        // Gather the even bits in the low half, and the odd bits in the high half.
        for (distance, mask) in [(1, 0x2222_2222), (2, 0x0c0c_0c0c), (4, 0x00f0_00f0), (8, 0x0000_ff00)] {
            let moved = (word ^ (word >> distance)) & mask;
            word = word ^ moved ^ (moved << distance);
        }
    }
    word
}
