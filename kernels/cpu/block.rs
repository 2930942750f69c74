//! Quantised blocks as they lie in memory: one block from each row of a strip, side by side.
//!
//! A block keeps the fields and the size that it has in the file, but each word (or narrower field) is followed by the
//! same word of the strip's other rows. One load therefore fetches a field for every row, and a format's decoder is
//! written as if for one row, with a row in each lane.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use half::f16;
use kiln_gguf::Format;

use super::fixed::{Columns, PIECE};
use super::vector::{Element, Floats, LANES, Words};

/// One byte for each row of a strip: the unit in which strips are measured.
pub type Bytes = [u8; LANES];

/// A format whose weights are `unit * multiple * (code - ZERO) - minimum`. A block has one unit, and each group of its
/// codes a multiple and a minimum.
pub trait Quantised: 'static {
    const FORMAT: Format;
    /// The weights in a group.
    const GROUP: usize = 32;
    /// The greatest code.
    const LARGEST: u8;
    /// The code that stands for zero, no nearer to 0 than to `LARGEST`; `None` in formats that have minimums instead.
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

    fn unit(block: Block) -> Floats;

    /// A small signed integer.
    #[inline(always)]
    fn multiple(_block: Block, _group: usize) -> Words {
        Words::splat(1)
    }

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

    /// The word at `offset` of each row, where it lies.
    #[inline(always)]
    pub fn bytes(&self, offset: usize) -> &[[u8; 4]; LANES] {
        bytemuck::from_bytes(self.0[offset..offset + 4].as_flattened())
    }

    #[inline(always)]
    pub fn u8(self, offset: usize) -> Words {
        Words::widen(&from_fn(|lane| self.0[offset][lane].into()))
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

impl<F: Quantised> Columns for F {
    const FORMAT: Format = F::FORMAT;
    const FIXED_FROM: usize = 48;

    #[inline(always)]
    fn piece(strip: &[Bytes], index: usize, columns: &mut [Floats; PIECE]) {
        let (values, bytes) = (F::FORMAT.block_values(), F::FORMAT.block_bytes());
        let (block, first) = (Block(&strip[index * PIECE / values * bytes..][..bytes]), index * PIECE % values);
        const { assert!(F::GROUP == PIECE) };
        let scale = F::unit(block) * F::multiple(block, first / F::GROUP).to_floats();
        let zero = Floats::splat(-f32::from(F::ZERO.unwrap_or(0))) * scale - F::minimum(block, first / F::GROUP);
        for (index, columns) in columns.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let codes = F::codes(block, first + 8 * index);
            *columns = from_fn(|at| ((codes[at / 4] >> (at % 4 * 8)) & 0xff).to_floats().mul_add(scale, zero));
        }
    }
}

/// Lays out up to [`LANES`] rows of the file as a strip, which is as long as one row.
pub fn interleave<F: Quantised>(rows: &[u8], strip: &mut [Bytes]) {
    let (row_bytes, bytes) = (strip.len(), F::FORMAT.block_bytes());
    for (index, block) in strip.chunks_exact_mut(bytes).enumerate() {
        interleave_block::<F>(&rows[index * bytes..], row_bytes, block);
    }
}

/// `rows` starts at the block in the first row.
fn interleave_block<F: Quantised>(rows: &[u8], row_bytes: usize, block: &mut [Bytes]) {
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
