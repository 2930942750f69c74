//! The K formats: 256 evenly spaced codes, in groups whose small scales share an f16.

use std::ops::Range;

use kiln_gguf::Format;

use super::{eight, nibbles};
use crate::kernels::block::{Block, Quantised};
use crate::kernels::vector::{Floats, Words};

/// Four of the 2-bit fields at `offset`, which lie in runs of 32 bytes, each moved to bit `to` of a byte.
#[inline(always)]
fn crumbs(block: Block, offset: usize, at: usize, to: usize) -> Words {
    block.fields(offset + at / 128 * 32 + at % 32, 2, at / 32 % 4, to)
}

/// One of the eight 6-bit multiples (`which` = 0) or minimums (1) of Q4_K and Q5_K.
#[inline(always)]
fn six_bits(block: Block, which: usize, group: usize) -> Words {
    let byte = block.element(4 + 4 * which, 8, group % 4);
    if group < 4 { byte & 63 } else { block.element(12, 4, group % 4 * 2 + which) | ((byte >> 6) << 4) }
}

pub struct Q2K;

impl Quantised for Q2K {
    const FORMAT: Format = Format::Q2_K;
    const GROUP: usize = 16;
    const LARGEST: u8 = 3;
    const ZERO: Option<u8> = None;
    const HALVES: Range<usize> = 80..84;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| crumbs(block, 16, at, 0))
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(80)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        block.element(0, 4, 2 * group)
    }

    #[inline(always)]
    fn minimum(block: Block, group: usize) -> Floats {
        block.f16(82) * block.element(0, 4, 2 * group + 1).to_floats()
    }
}

pub struct Q3K;

impl Quantised for Q3K {
    const FORMAT: Format = Format::Q3_K;
    const GROUP: usize = 16;
    const LARGEST: u8 = 7;
    const ZERO: Option<u8> = Some(4);
    const HALVES: Range<usize> = 108..110;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| crumbs(block, 32, at, 0) | block.fields(at % 32, 1, at / 32, 2))
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(108)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        let low = block.element(96, 4, group % 8 * 2 + group / 8);
        let high = block.element(104, 2, group % 4 * 4 + group / 4);
        (low | (high << 4)) - Words::splat(32)
    }
}

pub struct Q4K;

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
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        six_bits(block, 0, group)
    }

    #[inline(always)]
    fn minimum(block: Block, group: usize) -> Floats {
        block.f16(2) * six_bits(block, 1, group).to_floats()
    }
}

pub struct Q5K;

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
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        six_bits(block, 0, group)
    }

    #[inline(always)]
    fn minimum(block: Block, group: usize) -> Floats {
        block.f16(2) * six_bits(block, 1, group).to_floats()
    }
}

pub struct Q6K;

impl Quantised for Q6K {
    const FORMAT: Format = Format::Q6_K;
    const GROUP: usize = 16;
    const LARGEST: u8 = 63;
    const ZERO: Option<u8> = Some(32);
    const HALVES: Range<usize> = 208..210;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 0, 64, at) | crumbs(block, 128, at, 4))
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(208)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        (block.element(192, 8, group) ^ Words::splat(128)) - Words::splat(128)
    }
}
