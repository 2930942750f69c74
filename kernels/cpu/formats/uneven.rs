//! Formats whose 4-bit codes pick from 16 uneven values.

use std::ops::Range;

use bytemuck::must_cast as cast;
use kiln_gguf::Format;
use kiln_gguf::codebook::{IQ4, MXFP4};

use super::{eight, nibbles};
use crate::kernels::block::{Block, Quantised};
use crate::kernels::vector::{Floats, Words};

/// What eight of the nibbles at `offset` pick from `values`, plus `zero`.
#[inline(always)]
fn picked(block: Block, offset: usize, at: usize, values: [i8; 16], zero: u8) -> [Words; 2] {
    let codes = values.map(|value| zero.wrapping_add_signed(value));
    eight(at, |at| nibbles(block, offset, 16, at).look_up_bytes(codes))
}

pub struct Iq4Nl;

impl Quantised for Iq4Nl {
    const FORMAT: Format = Format::IQ4_NL;
    const LARGEST: u8 = 255;
    const ZERO: Option<u8> = Some(128);
    const HALVES: Range<usize> = 0..2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        picked(block, 2, at, IQ4, 128)
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }
}

pub struct Iq4Xs;

impl Quantised for Iq4Xs {
    const FORMAT: Format = Format::IQ4_XS;
    const LARGEST: u8 = 255;
    const ZERO: Option<u8> = Some(128);
    const HALVES: Range<usize> = 0..4;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        picked(block, 8, at, IQ4, 128)
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        (block.element(4, 4, group) | (((block.u16(2) >> (2 * group)) & 3) << 4)) - Words::splat(32)
    }
}

pub struct Mxfp4;

impl Quantised for Mxfp4 {
    const FORMAT: Format = Format::MXFP4;
    const LARGEST: u8 = 24;
    const ZERO: Option<u8> = Some(12);
    const BYTES: usize = 1;
    const HALVES: Range<usize> = 1..1;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        picked(block, 1, at, MXFP4, 12)
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        cast::<_, Floats>(block.u8(0) << 23) * Floats::splat(0.5)
    }
}
