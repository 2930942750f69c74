//! Formats whose codes are entries of a codebook.
//!
//! A look-up gives 16 bits for each half of a word: two entries of four levels, or two of eight. One shuffle of bytes
//! then turns levels and signs into codes.

use std::ops::Range;

use kiln_gguf::Format;
use kiln_gguf::codebook::{Codebook, IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

use super::eight;
use crate::kernels::block::{Block, Quantised};
use crate::kernels::vector::{Floats, Table, Words};

/// Each entry as the four nibbles that [`spread`] takes. An entry of eight has its last four two bits above its first.
const fn table<const QUADS: usize, const ENTRIES: usize>(book: &Codebook<QUADS>) -> Table<ENTRIES> {
    let (mut entries, mut index) = ([0; ENTRIES], 0);
    while index < QUADS {
        let quad = book.quads[index];
        let swapped = quad & 0xf00f | (quad & 0x00f0) << 4 | (quad & 0x0f00) >> 4;
        entries[index / (QUADS / ENTRIES)] |= swapped << (index % (QUADS / ENTRIES) * 2);
        index += 1;
    }
    Table(entries)
}

/// The nibbles of one half of a word, each at the bottom of a byte under bits that mean nothing.
#[inline(always)]
fn spread(entries: Words, half: usize) -> Words {
    let entry = if half == 0 { entries & 0xffff } else { entries >> 16 };
    entry | (entry << 12)
}

/// Two indices, a half each: their low bytes are the two of `low`, and their next `width` bits follow each other in
/// `high`, `stride` bits apart.
#[inline(always)]
fn indices(low: Words, high: Words, width: usize, stride: usize) -> Words {
    let mask = ((1 << width) - 1) << 8;
    ((low | (low << 8)) & 0x00ff_00ff) | ((high << 8) & mask) | ((high << (24 - stride)) & (mask << 16))
}

/// The levels of the eight values from `at` on, given the two entries of eight that cover their 16.
#[inline(always)]
fn eight_levels(entries: Words, at: usize) -> [Words; 2] {
    let both = spread(entries, at / 8 % 2);
    [both & 0x0303_0303, (both >> 2) & 0x0303_0303]
}

/// The levels of two entries of four.
#[inline(always)]
fn four_levels(entries: Words) -> [Words; 2] {
    [spread(entries, 0) & 0x0707_0707, spread(entries, 1) & 0x0707_0707]
}

/// Eight flags, in bit 3 of a byte each, from the seven bits of `seven`: an even number of them is set.
#[inline(always)]
fn even_flags(seven: Words) -> [Words; 2] {
    const PARITY: [u8; 16] = [0, 8, 8, 0, 8, 0, 0, 8, 8, 0, 0, 8, 0, 8, 8, 0];
    // Byte n of four copies starts with bit n.
    let twice = seven | (seven << 7);
    let copies = twice | (twice << 14);
    let last = (((copies << 3) ^ (copies >> 1)) & 0x0f00_0000).look_up_bytes(PARITY);
    [(copies << 3) & 0x0808_0808, ((copies >> 1) & 0x0808_0808) | last]
}

/// The codes of levels, which are `codes`' first eight, or its last eight where flagged.
#[inline(always)]
fn coded(levels: [Words; 2], flags: [Words; 2], codes: [u8; 16]) -> [Words; 2] {
    [(levels[0] | flags[0]).look_up_bytes(codes), (levels[1] | flags[1]).look_up_bytes(codes)]
}

/// For [`coded`]: `zero` plus or minus each level over `divisor`.
const fn signed(levels: [i8; 8], divisor: i8, zero: i8) -> [u8; 16] {
    let (mut codes, mut index) = ([0; 16], 0);
    while index < 8 {
        codes[index] = (zero + levels[index] / divisor) as u8;
        codes[index + 8] = (zero - levels[index] / divisor) as u8;
        index += 1;
    }
    codes
}

/// `unit * (2 * number + 1) / divisor`.
#[inline(always)]
fn odd_scale(unit: Floats, number: Words, divisor: f32) -> Floats {
    unit * number.to_floats().mul_add(Floats::splat(2.0 / divisor), Floats::splat(1.0 / divisor))
}

/// Eight values of -1, 0 or 1, shifted up by an eighth, or down if `down` is 1: in eighths, plus 9.
#[inline(always)]
fn ternary(indices: Words, at: usize, down: Words) -> [Words; 2] {
    static TABLE: Table<2048> = table(&IQ1);
    let twice = (down << 3) | (down << 11);
    let levels = eight_levels(indices.look_up_halves(&TABLE), at);
    coded(levels, [twice | (twice << 16); 2], [2, 10, 18, 0, 0, 0, 0, 0, 0, 8, 16, 0, 0, 0, 0, 0])
}

pub struct Iq1S;

impl Quantised for Iq1S {
    const FORMAT: Format = Format::IQ1_S;
    const LARGEST: u8 = 18;
    const ZERO: Option<u8> = Some(9);
    const HALVES: Range<usize> = 0..2;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        let group = block.element(34, 16, at / 32);
        ternary(indices(block.element(2, 16, at / 16), group >> (at / 16 % 2 * 6), 3, 3), at, group >> 15)
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        odd_scale(block.f16(0), (block.element(34, 16, group) >> 12) & 7, 8.0)
    }
}

pub struct Iq1M;

impl Quantised for Iq1M {
    const FORMAT: Format = Format::IQ1_M;
    const GROUP: usize = 16;
    const LARGEST: u8 = 18;
    const ZERO: Option<u8> = Some(9);
    const HALVES: Range<usize> = 0..0;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        let high = block.element(32, 8, at / 16);
        ternary(indices(block.element(0, 16, at / 16), high, 3, 4), at, (high >> (at / 8 % 2 * 4 + 3)) & 1)
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        let nibble = |index: usize| block.element(48, 4, 4 * index + 3) << (4 * index);
        let unit = (nibble(0) | nibble(1) | nibble(2) | nibble(3)).halves_to_floats();
        odd_scale(unit, (block.element(48, 16, group / 4) >> (group % 4 * 3)) & 7, 8.0)
    }
}

pub struct Iq2Xxs;

impl Quantised for Iq2Xxs {
    const FORMAT: Format = Format::IQ2_XXS;
    const LARGEST: u8 = 86;
    const ZERO: Option<u8> = Some(43);
    const HALVES: Range<usize> = 0..2;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        static TABLE: Table<256> = table(&IQ2_XXS);
        let (group, none) = (2 + at / 32 * 8, Words::splat(0));
        let entries = indices(block.element(group, 16, at / 16 % 2), none, 0, 0).look_up_halves(&TABLE);
        let flags = even_flags((block.word(group + 4) >> (at / 8 % 4 * 7)) & 127);
        coded(eight_levels(entries, at), flags, const { signed(IQ2_XXS.levels, 1, 43) })
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        odd_scale(block.f16(0), block.word(6 + 8 * group) >> 28, 8.0)
    }
}

pub struct Iq2Xs;

impl Quantised for Iq2Xs {
    const FORMAT: Format = Format::IQ2_XS;
    const GROUP: usize = 16;
    const LARGEST: u8 = 86;
    const ZERO: Option<u8> = Some(43);
    const HALVES: Range<usize> = 0..2;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        static TABLE: Table<512> = table(&IQ2_XS);
        let entries = (block.word(2 + at / 16 * 4) & 0x01ff_01ff).look_up_halves(&TABLE);
        let flags = even_flags(block.element(2, 16, at / 8) >> 9);
        coded(eight_levels(entries, at), flags, const { signed(IQ2_XS.levels, 1, 43) })
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        odd_scale(block.f16(0), block.element(66, 4, group), 8.0)
    }
}

pub struct Iq2S;

impl Quantised for Iq2S {
    const FORMAT: Format = Format::IQ2_S;
    const GROUP: usize = 16;
    const LARGEST: u8 = 86;
    const ZERO: Option<u8> = Some(43);
    const HALVES: Range<usize> = 0..2;
    const FLAGS: Range<usize> = 34..66;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        static TABLE: Table<1024> = table(&IQ2_S);
        let entries =
            indices(block.element(2, 16, at / 16), block.element(66, 4, at / 16), 2, 2).look_up_halves(&TABLE);
        coded(eight_levels(entries, at), eight(at, |at| block.flags(34, at, 3)), const { signed(IQ2_S.levels, 1, 43) })
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        odd_scale(block.f16(0), block.element(74, 4, group), 8.0)
    }
}

pub struct Iq3Xxs;

impl Quantised for Iq3Xxs {
    const FORMAT: Format = Format::IQ3_XXS;
    const LARGEST: u8 = 62;
    const ZERO: Option<u8> = Some(31);
    const HALVES: Range<usize> = 0..2;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        static TABLE: Table<256> = table(&IQ3_XXS);
        let entries = indices(block.element(2, 16, at / 8), Words::splat(0), 0, 0).look_up_halves(&TABLE);
        let flags = even_flags((block.word(66 + at / 32 * 4) >> (at / 8 % 4 * 7)) & 127);
        coded(four_levels(entries), flags, const { signed(IQ3_XXS.levels, 2, 31) })
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        odd_scale(block.f16(0), block.word(66 + 4 * group) >> 28, 2.0)
    }
}

pub struct Iq3S;

impl Quantised for Iq3S {
    const FORMAT: Format = Format::IQ3_S;
    const LARGEST: u8 = 30;
    const ZERO: Option<u8> = Some(15);
    const HALVES: Range<usize> = 0..2;
    const FLAGS: Range<usize> = 74..106;
    const PANEL_FROM: usize = 2;

    #[inline(always)]
    fn codes(block: Block, at: usize) -> [Words; 2] {
        static TABLE: Table<512> = table(&IQ3_S);
        let entries = indices(block.element(2, 16, at / 8), block.element(66, 2, at / 8), 1, 1).look_up_halves(&TABLE);
        coded(four_levels(entries), eight(at, |at| block.flags(74, at, 3)), const { signed(IQ3_S.levels, 1, 15) })
    }

    #[inline(always)]
    fn scale(block: Block, group: usize) -> Floats {
        odd_scale(block.f16(0), block.element(106, 4, group), 1.0)
    }
}
