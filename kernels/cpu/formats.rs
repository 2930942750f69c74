//! The quantised formats. A new one is a decoder here and a line in [`product`].

use std::ops::Range;

use half::{bf16, f16};
use kiln_gguf::{Format, IQ3_S_GRID, IQ4_VALUES};

use super::Product;
use super::block::{Block, Quantised};
use super::float::FloatProduct;
use super::integer::IntegerProduct;
use super::vector::{Codebook, Dot, Floats, Words};

/// The kernel for matrices of `format`.
pub fn product<D: Dot>(format: Format) -> &'static dyn Product {
    match format {
        Format::F32 => &FloatProduct::<f32>::KERNEL,
        Format::F16 => &FloatProduct::<f16>::KERNEL,
        Format::BF16 => &FloatProduct::<bf16>::KERNEL,
        Format::Q8_0 => &IntegerProduct::<Q8_0, D>::KERNEL,
        Format::Q4_0 => &IntegerProduct::<Q4_0, D>::KERNEL,
        Format::Q5_0 => &IntegerProduct::<Q5_0, D>::KERNEL,
        Format::Q4_K => &IntegerProduct::<Q4K, D>::KERNEL,
        Format::Q5_K => &IntegerProduct::<Q5K, D>::KERNEL,
        Format::Q6_K => &IntegerProduct::<Q6K, D>::KERNEL,
        Format::IQ3_S => &IntegerProduct::<Iq3S, D>::KERNEL,
        Format::IQ4_XS => &IntegerProduct::<Iq4Xs, D>::KERNEL,
    }
}

/// The eight codes from `at` on, given a way to get four.
#[inline(always)]
fn eight(at: usize, four: impl Fn(usize) -> Words) -> [Words; 2] {
    [four(at), four(at + 4)]
}

/// Four of the nibbles at `offset`, which lie in runs of `run` bytes: all the low nibbles of a run, then the high.
#[inline(always)]
fn nibbles(block: Block, offset: usize, run: usize, at: usize) -> Words {
    block.fields(offset + at / (2 * run) * run + at % run, 4, at / run % 2, 0)
}

/// One of the eight 6-bit scales (`which` = 0) or minimums (1) of Q4_K and Q5_K, times its 16-bit factor.
#[inline(always)]
fn six_bit_factor(block: Block, which: usize, group: usize) -> Floats {
    let byte = block.element(4 + 4 * which, 8, group % 4);
    let bits = if group < 4 { byte & 63 } else { block.element(12, 4, group % 4 * 2 + which) | ((byte >> 6) << 4) };
    block.f16(2 * which) * bits.to_floats()
}

struct Q8_0;

impl Quantised for Q8_0 {
    const FORMAT: Format = Format::Q8_0;
    const LARGEST: u8 = 255;
    const ZERO: Option<u8> = Some(128);
    const HALVES: Range<usize> = 0..2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| block.word(2 + at) ^ Words::splat(0x8080_8080))
    }

    #[inline(always)]
    fn scale(block: Block, _: usize) -> Floats {
        block.f16(0)
    }
}

struct Q4_0;

impl Quantised for Q4_0 {
    const FORMAT: Format = Format::Q4_0;
    const LARGEST: u8 = 15;
    const ZERO: Option<u8> = Some(8);
    const HALVES: Range<usize> = 0..2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 2, 16, at))
    }

    #[inline(always)]
    fn scale(block: Block, _: usize) -> Floats {
        block.f16(0)
    }
}

struct Q5_0;

impl Quantised for Q5_0 {
    const FORMAT: Format = Format::Q5_0;
    const LARGEST: u8 = 31;
    const ZERO: Option<u8> = Some(16);
    const HALVES: Range<usize> = 0..2;
    const FLAGS: Range<usize> = 2..6;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 6, 16, at) | block.flags(2, at, 4))
    }

    #[inline(always)]
    fn scale(block: Block, _: usize) -> Floats {
        block.f16(0)
    }
}

struct Q4K;

impl Quantised for Q4K {
    const FORMAT: Format = Format::Q4_K;
    const LARGEST: u8 = 15;
    const ZERO: Option<u8> = None;
    const HALVES: Range<usize> = 0..4;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 16, 32, at))
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        six_bit_factor(block, 0, group)
    }

    #[inline(always)]
    fn minimum(block: Block, group: usize) -> Floats {
        six_bit_factor(block, 1, group)
    }
}

struct Q5K;

impl Quantised for Q5K {
    const FORMAT: Format = Format::Q5_K;
    const LARGEST: u8 = 31;
    const ZERO: Option<u8> = None;
    const HALVES: Range<usize> = 0..4;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 48, 32, at) | block.fields(16 + at % 32, 1, at / 32, 4))
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        six_bit_factor(block, 0, group)
    }

    #[inline(always)]
    fn minimum(block: Block, group: usize) -> Floats {
        six_bit_factor(block, 1, group)
    }
}

struct Q6K;

impl Quantised for Q6K {
    const FORMAT: Format = Format::Q6_K;
    const GROUP: usize = 16;
    const LARGEST: u8 = 63;
    const ZERO: Option<u8> = Some(32);
    const HALVES: Range<usize> = 208..210;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 0, 64, at) | block.fields(128 + at / 128 * 32 + at % 32, 2, at / 32 % 4, 4))
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        block.f16(208) * ((block.element(192, 8, group) ^ Words::splat(128)).to_floats() - Floats::splat(128.0))
    }
}

struct Iq3S;

impl Quantised for Iq3S {
    const FORMAT: Format = Format::IQ3_S;
    const LARGEST: u8 = 30;
    const ZERO: Option<u8> = Some(15);
    const HALVES: Range<usize> = 0..2;
    const FLAGS: Range<usize> = 74..106;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        // A codebook entry's four odd magnitudes, halved, in the nibbles that are cheapest to spread over four bytes.
        static GRID: Codebook = {
            let (mut grid, mut index) = ([0; 512], 0);
            while index < 512 {
                let halved = (IQ3_S_GRID[index] >> 1) & 0x0707_0707;
                grid[index] = (halved | halved >> 12) as u16;
                index += 1;
            }
            Codebook(grid)
        };
        const SIGNED: [u8; 16] = [16, 18, 20, 22, 24, 26, 28, 30, 14, 12, 10, 8, 6, 4, 2, 0];

        let (low, high) = (block.element(2, 16, at / 8), block.element(66, 2, at / 8));
        let indices = ((low | (low << 8)) & 0x00ff_00ff) | (((high << 8) | (high << 23)) & 0x0100_0100);
        let entries = indices.look_up_halves(&GRID);
        let signed =
            |at, entry: Words| (((entry | (entry << 12)) & 0x0707_0707) | block.flags(74, at, 3)).look_up_bytes(SIGNED);
        [signed(at, entries & 0xffff), signed(at + 4, entries >> 16)]
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        block.f16(0) * ((block.element(106, 4, group) << 1) | Words::splat(1)).to_floats()
    }
}

struct Iq4Xs;

impl Quantised for Iq4Xs {
    const FORMAT: Format = Format::IQ4_XS;
    const LARGEST: u8 = 255;
    const ZERO: Option<u8> = Some(128);
    const HALVES: Range<usize> = 0..4;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        let codes = IQ4_VALUES.map(|value| value as u8 ^ 0x80);
        eight(at, |at| nibbles(block, 8, 16, at).look_up_bytes(codes))
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        let bits = block.element(4, 4, group) | (((block.u16(2) >> (2 * group)) & 3) << 4);
        block.f16(0) * (bits.to_floats() - Floats::splat(32.0))
    }
}
