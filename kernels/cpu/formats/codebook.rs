//! Formats whose codes are entries of a codebook.
//!
//! A look-up gives an entry of four levels, or of eight. One shuffle of bytes
//! then turns levels and signs into codes.

use std::ops::Range;

use bytemuck::Zeroable;
use kiln_gguf::Format;
use kiln_gguf::codebook::{Codebook, IQ1, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

use super::eight;
use crate::kernels::block::{Block, Quantised};
use crate::kernels::vector::{Floats, Indices, Table, Words};

/// Each entry as four nibbles. An entry of eight has its last four levels two bits above its first.
const fn table<const QUADS: usize, const ENTRIES: usize>(book: &Codebook<QUADS>) -> Table<ENTRIES> {
    let (mut entries, mut index) = ([0; ENTRIES], 0);
    while index < QUADS {
        entries[index / (QUADS / ENTRIES)] |= book.quads[index] << (index % (QUADS / ENTRIES) * 2);
        index += 1;
    }
    Table::new(entries)
}

/// Entry `index`, where the array at `offset` has the low bytes of the indices. `high` is for it and its neighbour.
#[inline(always)]
fn entry<const N: usize>(table: &Table<N>, block: Block, offset: usize, index: usize, high: [Words; 2]) -> Words {
    let indices = |which: usize| Indices { byte: index % 4 / 2 * 2 + which, high: high[which] };
    table.look_up(block.bytes(offset + index / 4 * 4), [indices(0), indices(1)], index % 2)
}

/// Two fields of `width` bits, the second `stride` bits above the first.
#[inline(always)]
fn two_fields(bits: Words, width: usize, stride: usize) -> [Words; 2] {
    [bits & ((1 << width) - 1), (bits >> stride) & ((1 << width) - 1)]
}

/// The levels of an entry of eight.
#[inline(always)]
fn eight_levels(entry: Words) -> [Words; 2] {
    [entry & 0x0303_0303, (entry >> 2) & 0x0303_0303]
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

#[inline(always)]
fn odd(number: Words) -> Words {
    (number << 1) | Words::splat(1)
}

/// Eight values of -1, 0 or 1, shifted up by an eighth, or down if `down` is 1: in eighths, plus 9.
#[inline(always)]
fn ternary(block: Block, offset: usize, at: usize, high: [Words; 2], down: Words) -> [Words; 2] {
    static TABLE: Table<2048> = table(&IQ1);
    let twice = (down << 3) | (down << 11);
    let levels = eight_levels(entry(&TABLE, block, offset, at / 8, high));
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
        ternary(block, 2, at, two_fields(group >> (at / 16 % 2 * 6), 3, 3), group >> 15)
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0) * Floats::splat(0.125)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        odd((block.element(34, 16, group) >> 12) & 7)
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
        ternary(block, 0, at, two_fields(high, 3, 4), (high >> (at / 8 % 2 * 4 + 3)) & 1)
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        let nibble = |index: usize| block.element(48, 4, 4 * index + 3) << (4 * index);
        (nibble(0) | nibble(1) | nibble(2) | nibble(3)).halves_to_floats() * Floats::splat(0.125)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        odd((block.element(48, 16, group / 4) >> (group % 4 * 3)) & 7)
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
        let group = 2 + at / 32 * 8;
        let entry = entry(&TABLE, block, group, at / 8 % 4, Zeroable::zeroed());
        let flags = even_flags((block.word(group + 4) >> (at / 8 % 4 * 7)) & 127);
        coded(eight_levels(entry), flags, const { signed(IQ2_XXS.levels, 1, 43) })
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0) * Floats::splat(0.125)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        odd(block.word(6 + 8 * group) >> 28)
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
        let offset = 2 + at / 16 * 4;
        let indices = |byte: usize| Indices { byte, high: block.element(offset, 1, 8 * byte + 8) };
        let entry = TABLE.look_up(block.bytes(offset), [indices(0), indices(2)], at / 8 % 2);
        let flags = even_flags(block.element(2, 16, at / 8) >> 9);
        coded(eight_levels(entry), flags, const { signed(IQ2_XS.levels, 1, 43) })
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0) * Floats::splat(0.125)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        odd(block.element(66, 4, group))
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
        let entry = entry(&TABLE, block, 2, at / 8, two_fields(block.element(66, 4, at / 16), 2, 2));
        coded(eight_levels(entry), eight(at, |at| block.flags(34, at, 3)), const { signed(IQ2_S.levels, 1, 43) })
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0) * Floats::splat(0.125)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        odd(block.element(74, 4, group))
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
        let entries = eight(
            at,
            #[inline(always)]
            |at| entry(&TABLE, block, 2, at / 4, Zeroable::zeroed()),
        );
        let flags = even_flags((block.word(66 + at / 32 * 4) >> (at / 8 % 4 * 7)) & 127);
        coded(entries, flags, const { signed(IQ3_XXS.levels, 2, 31) })
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0) * Floats::splat(0.5)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        odd(block.word(66 + 4 * group) >> 28)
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
        let high = two_fields(block.element(66, 8, at / 32) >> (at % 32 / 4), 1, 1);
        let entries = eight(
            at,
            #[inline(always)]
            |at| entry(&TABLE, block, 2, at / 4, high),
        );
        coded(entries, eight(at, |at| block.flags(74, at, 3)), const { signed(IQ3_S.levels, 1, 15) })
    }

    #[inline(always)]
    fn unit(block: Block) -> Floats {
        block.f16(0)
    }

    #[inline(always)]
    fn multiple(block: Block, group: usize) -> Words {
        odd(block.element(106, 4, group))
    }
}
