//! Formats of 32 evenly spaced codes under an f16 scale.

use std::ops::Range;

use kiln_gguf::Format;

use super::{eight, nibbles};
use crate::kernels::block::{Block, Quantised};
use crate::kernels::vector::{Floats, Words};

pub struct Q8_0;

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
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }
}

pub struct Q4_0;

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
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }
}

pub struct Q4_1;

impl Quantised for Q4_1 {
    const FORMAT: Format = Format::Q4_1;
    const LARGEST: u8 = 15;
    const ZERO: Option<u8> = None;
    const HALVES: Range<usize> = 0..4;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 4, 16, at))
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum(block: Block, _: usize) -> Floats {
        Floats::splat(0.0) - block.f16(2)
    }
}

pub struct Q5_0;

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
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }
}

pub struct Q5_1;

impl Quantised for Q5_1 {
    const FORMAT: Format = Format::Q5_1;
    const LARGEST: u8 = 31;
    const ZERO: Option<u8> = None;
    const HALVES: Range<usize> = 0..4;
    const FLAGS: Range<usize> = 4..8;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        eight(at, |at| nibbles(block, 8, 16, at) | block.flags(4, at, 4))
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn minimum(block: Block, _: usize) -> Floats {
        Floats::splat(0.0) - block.f16(2)
    }
}
