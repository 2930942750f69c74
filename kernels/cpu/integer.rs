//! Products of quantised weights and inputs rounded to 8 bits.
//!
//! An input is encoded in *spans* that share a scale. A span holds that scale and then, for each group of weights, a
//! word that corrects for the format's zero or minimum, and the group's rounded values.

use std::array::{from_fn, from_mut};
use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice_mut, must_cast as cast};

use super::Product;
use super::block::{Block, Bytes, Quantised, interleave};
use super::float::LOOKAHEAD;
use super::vector::{Dot, Floats, LANES, TILE, Words, prefetch};

/// From this many inputs on, a strip is decoded once into a panel, rather than once for each input.
const PANEL_FROM: usize = 3;

/// The sizes that follow from a format.
trait Sizes: Quantised {
    const BLOCK: usize = Self::FORMAT.block_values();
    const BLOCK_BYTES: usize = Self::FORMAT.block_bytes();
    /// The inputs that share a scale. Half a large block costs 1% in speed, and rounds more finely than a whole one.
    const SPAN: usize = if Self::BLOCK > 128 { 128 } else { Self::BLOCK };
    /// The words of four codes, or of four inputs, in a group.
    const QUADS: usize = Self::GROUP / 4;
    const SPAN_WORDS: usize = 1 + Self::SPAN / Self::GROUP * (1 + Self::QUADS);
    /// The vectors of a decoded group: its codes, its scale and any minimum.
    const PANEL_VECTORS: usize = Self::QUADS + 1 + Self::ZERO.is_none() as usize;
}

impl<F: Quantised> Sizes for F {}

/// One group of weights of each row of a strip.
trait Group {
    /// The eight codes from `4 * quad` on.
    fn codes(&self, quad: usize) -> [Words; 2];
    fn scale(&self) -> Floats;
    fn minimum(&self) -> Floats;
}

/// A group that is decoded as it is read.
struct Packed<'a, F> {
    block: Block<'a>,
    group: usize,
    format: PhantomData<F>,
}

impl<'a, F: Quantised> Packed<'a, F> {
    #[inline(always)]
    fn new(strip: &'a [Bytes], group: usize) -> Self {
        let groups = F::BLOCK / F::GROUP;
        let (block, group) = (&strip[group / groups * F::BLOCK_BYTES..][..F::BLOCK_BYTES], group % groups);
        let share = (F::BLOCK_BYTES * LANES).div_ceil(groups);
        for line in (0..share).step_by(64) {
            prefetch(block.as_ptr().cast::<u8>().wrapping_add(LOOKAHEAD + group * share + line));
        }
        Self { block: Block(block), group, format: PhantomData }
    }
}

impl<F: Quantised> Group for Packed<'_, F> {
    #[inline(always)]
    fn codes(&self, quad: usize) -> [Words; 2] {
        F::codes(self.block, self.group * F::GROUP + 4 * quad)
    }

    #[inline(always)]
    fn scale(&self) -> Floats {
        F::scale(self.block, self.group)
    }

    #[inline(always)]
    fn minimum(&self) -> Floats {
        F::minimum(self.block, self.group)
    }
}

/// A group in a panel: its scale, its codes and any minimum.
impl Group for &[Words] {
    #[inline(always)]
    fn codes(&self, quad: usize) -> [Words; 2] {
        [self[1 + quad], self[2 + quad]]
    }

    #[inline(always)]
    fn scale(&self) -> Floats {
        cast(self[0])
    }

    #[inline(always)]
    fn minimum(&self) -> Floats {
        cast(self[self.len() - 1])
    }
}

/// Decodes a strip into a panel.
#[inline(never)]
fn decode<F: Quantised>(strip: &[Bytes], panel: &mut [Words]) {
    for (index, decoded) in panel.chunks_exact_mut(F::PANEL_VECTORS).enumerate() {
        let group = Packed::<F>::new(strip, index);
        decoded[0] = cast(group.scale());
        for quad in (0..F::QUADS / 2).map(|pair| 2 * pair) {
            [decoded[1 + quad], decoded[2 + quad]] = group.codes(quad);
        }
        if F::ZERO.is_none() {
            decoded[1 + F::QUADS] = cast(group.minimum());
        }
    }
}

/// Adds to each of `sums` the dot product of a group's codes and that input's rounded values.
#[inline(always)]
fn dot<F: Quantised, D: Dot, const N: usize>(group: &impl Group, inputs: [&[u32]; N], sums: &mut [Words; N]) {
    // Codes so large that eight products could overflow a partial sum are taken a nibble at a time.
    let fitting = |largest: u8| (D::CAPACITY / (2 * 127 * usize::from(largest))).min(F::QUADS);
    let split = fitting(F::LARGEST) < 2;
    let run = 1 << fitting(if split { 15 } else { F::LARGEST }).ilog2();
    for nibble in 0..1 + usize::from(split) {
        for first in (0..F::QUADS / run).map(|index| index * run) {
            let mut partials = *sums;
            for index in 0..N {
                partials[index] = D::start(sums[index]);
            }
            for quad in (0..run / 2).map(|pair| first + 2 * pair) {
                let codes = group.codes(quad);
                for half in 0..2 {
                    let codes = if split { (codes[half] >> (4 * nibble)) & 0x0f0f_0f0f } else { codes[half] };
                    for index in 0..N {
                        partials[index] = D::step(partials[index], codes, Words::splat(inputs[index][quad + half]));
                    }
                }
            }
            for index in 0..N {
                sums[index] = D::finish(sums[index], partials[index], 1 << (4 * nibble));
            }
        }
    }
}

/// Multiplies a strip, whose groups `group_at` gives, by `N` inputs.
#[inline(never)]
fn tile<F: Quantised, D: Dot, G: Group, const N: usize>(
    group_at: impl Fn(usize) -> G,
    inputs: &[u32],
    totals: &mut [Floats; N],
) {
    let (stride, groups) = (inputs.len() / N, F::SPAN / F::GROUP);
    *totals = [Floats::zeroed(); N];
    for span in 0..stride / F::SPAN_WORDS {
        let spans: [&[u32]; N] = from_fn(|index| &inputs[index * stride + span * F::SPAN_WORDS..][..F::SPAN_WORDS]);
        let mut products = [Floats::zeroed(); N];
        for within in 0..groups {
            let (group, at) = (group_at(span * groups + within), 1 + within * (1 + F::QUADS));
            let corrections: [Words; N] = from_fn(|index| Words::splat(spans[index][at]));
            let mut sums = if F::ZERO.is_some() { corrections } else { [Words::zeroed(); N] };
            dot::<F, D, N>(&group, from_fn(|index| &spans[index][at + 1..][..F::QUADS]), &mut sums);
            let scale = group.scale();
            for index in 0..N {
                products[index] = sums[index].to_floats().mul_add(scale, products[index]);
            }
            if F::ZERO.is_none() {
                let minimum = group.minimum();
                for index in 0..N {
                    products[index] = minimum.mul_add(cast(corrections[index]), products[index]);
                }
            }
        }
        for index in 0..N {
            totals[index] = products[index].mul_add(cast(Words::splat(spans[index][0])), totals[index]);
        }
    }
}

#[inline(never)]
fn encode<F: Quantised>(input: &[f32], encoded: &mut [u32]) {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    for (values, span) in input.chunks_exact(F::SPAN).zip(encoded.chunks_exact_mut(F::SPAN_WORDS)) {
        // Compared as bits, a NaN is the largest, and so reaches the output.
        let largest = f32::from_bits(values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest)));
        let factor = (127.0 / largest).min(f32::MAX);
        span[0] = (largest / 127.0).to_bits();
        for (values, group) in values.chunks_exact(F::GROUP).zip(span[1..].chunks_exact_mut(1 + F::QUADS)) {
            let mut sum = 0;
            for (value, rounded) in values.iter().zip(cast_slice_mut::<_, i8>(&mut group[1..])) {
                *rounded = (value * factor + ROUNDER).to_bits() as i8;
                sum += i32::from(*rounded);
            }
            group[0] = F::ZERO.map_or((-sum as f32).to_bits(), |zero| (-sum * i32::from(zero)) as u32);
        }
    }
}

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
        columns / F::SPAN * F::SPAN_WORDS
    }

    fn encode(&self, input: &[f32], encoded: &mut [u32]) {
        encode::<F>(input, encoded);
    }

    fn multiply(&self, strip: &[Bytes], inputs: &[u32], panel: &mut Vec<Words>, outputs: &mut [Floats]) {
        let columns = strip.len() / F::BLOCK_BYTES * F::BLOCK;
        let stride = self.encoded_words(columns);
        if outputs.len() < PANEL_FROM {
            for (input, output) in inputs.chunks_exact(stride).zip(outputs) {
                tile::<F, D, _, 1>(
                    #[inline(always)]
                    |index| Packed::<F>::new(strip, index),
                    input,
                    from_mut(output),
                );
            }
            return;
        }
        let vectors = columns / F::GROUP * F::PANEL_VECTORS;
        panel.resize(panel.len().max(vectors), Words::zeroed());
        decode::<F>(strip, &mut panel[..vectors]);
        let panel = &panel[..vectors];
        let group_at = |index: usize| &panel[index * F::PANEL_VECTORS..][..F::PANEL_VECTORS];
        let (tiles, rest) = outputs.as_chunks_mut::<TILE>();
        let (tile_inputs, rest_inputs) = inputs.split_at(tiles.len() * TILE * stride);
        for (inputs, outputs) in tile_inputs.chunks_exact(TILE * stride).zip(tiles) {
            tile::<F, D, _, TILE>(group_at, inputs, outputs);
        }
        for (input, output) in rest_inputs.chunks_exact(stride).zip(rest) {
            tile::<F, D, _, 1>(group_at, input, from_mut(output));
        }
    }
}
