//! Products of quantised weights and inputs rounded to 8 bits.
//!
//! An input is encoded in *spans* that share a scale. A span holds that scale and then, for each group of weights, a
//! word that corrects for the format's zero or minimum, and the group's rounded values.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::{Zeroable, cast_slice_mut, must_cast as cast};

use super::Product;
use super::block::{Block, Bytes, Quantised, interleave};
use super::float::LOOKAHEAD;
use super::vector::{Dot, Floats, LANES, TILE, Words, prefetch};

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
    const FETCHES: usize = Self::GROUP_BYTES.div_ceil(4 * 64);
    /// The words of four codes, or of four inputs, in a group.
    const QUADS: usize = Self::GROUP / 4;
    const SPAN_WORDS: usize = 1 + Self::SPAN / Self::GROUP * (1 + Self::QUADS);
    /// The vectors of a decoded group: its codes, its scale and any minimum.
    const PANEL_VECTORS: usize = Self::QUADS + 1 + Self::ZERO.is_none() as usize;
}

impl<F: Quantised> Sizes for F {}

/// Where a product gets its weights.
trait Source: Copy {
    fn group(self, block: usize, group: usize) -> impl Group;
}

/// One group of weights of each row of a strip.
trait Group {
    /// The eight codes from `4 * quad` on.
    fn codes(&self, quad: usize) -> [Words; 2];
    fn scale(&self) -> Floats;
    fn minimum(&self) -> Floats;
}

/// A strip, decoded as it is read.
struct Packed<'a, F>(&'a [Bytes], PhantomData<F>);

impl<F: Quantised> Source for &Packed<'_, F> {
    #[inline(always)]
    fn group(self, block: usize, group: usize) -> impl Group {
        let block = &self.0[block * F::BLOCK_BYTES..][..F::BLOCK_BYTES];
        for line in (0..F::GROUP_BYTES).step_by(64) {
            prefetch(block.as_ptr().cast::<u8>().wrapping_add(LOOKAHEAD + group * F::GROUP_BYTES + line));
        }
        (Block(block), group, self.1)
    }
}

impl<F: Quantised> Group for (Block<'_>, usize, PhantomData<F>) {
    #[inline(always)]
    fn codes(&self, quad: usize) -> [Words; 2] {
        F::codes(self.0, self.1 * F::GROUP + 4 * quad)
    }

    #[inline(always)]
    fn scale(&self) -> Floats {
        F::scale(self.0, self.1)
    }

    #[inline(always)]
    fn minimum(&self) -> Floats {
        F::minimum(self.0, self.1)
    }
}

/// A strip that has been decoded. Each pass over it fetches a part of the next strip from memory.
struct Panel<'a, F> {
    vectors: &'a [Words],
    ahead: *const u8,
    /// The bytes that `ahead` moves on for each group.
    pace: usize,
    format: PhantomData<F>,
}

impl<F: Quantised> Source for &Panel<'_, F> {
    #[inline(always)]
    fn group(self, block: usize, group: usize) -> impl Group {
        let index = block * F::GROUPS + group;
        for part in 0..F::FETCHES {
            prefetch(self.ahead.wrapping_add((index * F::FETCHES + part) * self.pace));
        }
        &self.vectors[index * F::PANEL_VECTORS..][..F::PANEL_VECTORS]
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

/// A loop of up to four rounds, written out, so that the shifts of a format's decoder become constants.
macro_rules! unrolled {
    ($round:ident < $rounds:expr => $body:block) => {
        unrolled!(0 1 2 3: $round < $rounds => $body)
    };
    ($($value:literal)*: $round:ident < $rounds:expr => $body:block) => {
        $(let $round: usize = $value; if $round < $rounds $body)*
    };
}

/// Decodes a strip into a panel.
#[inline(never)]
fn decode<F: Quantised>(strip: &Packed<F>, panel: &mut [Words]) {
    for (block, panel) in panel.chunks_exact_mut(F::GROUPS * F::PANEL_VECTORS).enumerate() {
        for (index, decoded) in panel.chunks_exact_mut(F::PANEL_VECTORS).enumerate() {
            let group = strip.group(block, index);
            decoded[0] = cast(group.scale());
            unrolled!(pair < F::QUADS / 2 => {
                [decoded[1 + 2 * pair], decoded[2 + 2 * pair]] = group.codes(2 * pair);
            });
            if F::ZERO.is_none() {
                decoded[1 + F::QUADS] = cast(group.minimum());
            }
        }
    }
}

/// Whether codes must be made signed, by taking off a zero of 128. They then need no correction.
const fn centred<F: Quantised, D: Dot>() -> bool {
    assert!(F::LARGEST < 128 || matches!(F::ZERO, Some(128)));
    D::SIGNED_CODES && F::LARGEST >= 128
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
            let mut partials: [Words; N] = from_fn(|index| D::start(sums[index]));
            unrolled!(pair < run / 2 => {
                for (quad, mut codes) in (first + 2 * pair..).zip(group.codes(first + 2 * pair)) {
                    if split {
                        codes = (codes >> (4 * nibble)) & 0x0f0f_0f0f;
                    } else if centred::<F, D>() {
                        codes = codes ^ Words::splat(0x8080_8080);
                    }
                    for index in 0..N {
                        partials[index] = D::step(partials[index], codes, Words::splat(inputs[index][quad]));
                    }
                }
            });
            *sums = from_fn(|index| D::finish(sums[index], partials[index], 1 << (4 * nibble)));
        }
    }
}

/// Adds to each of `products` one group's weights times that input's part, a correction and the rounded values.
#[inline(always)]
fn multiply_group<F: Quantised, D: Dot, const N: usize>(
    group: impl Group,
    inputs: [&[u32]; N],
    products: &mut [Floats; N],
) {
    let corrections: [Words; N] = from_fn(|index| Words::splat(inputs[index][0]));
    let mut sums = if F::ZERO.is_some() && !centred::<F, D>() { corrections } else { [Words::zeroed(); N] };
    dot::<F, D, N>(&group, from_fn(|index| &inputs[index][1..]), &mut sums);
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

/// Multiplies a strip by up to `TILE` inputs.
fn tile<F: Quantised, D: Dot>(source: impl Source, inputs: &[u32], outputs: &mut [Floats]) {
    match outputs.len() {
        1 => tile_of::<F, D, 1>(source, inputs, outputs),
        2 | 3 => tile_of::<F, D, 3>(source, inputs, outputs),
        _ => tile_of::<F, D, TILE>(source, inputs, outputs),
    }
}

/// Where there are fewer than `N` inputs, the last is repeated.
#[inline(never)]
fn tile_of<F: Quantised, D: Dot, const N: usize>(source: impl Source, inputs: &[u32], outputs: &mut [Floats]) {
    let stride = inputs.len() / outputs.len();
    let inputs: [&[u32]; N] = from_fn(|index| &inputs[index.min(outputs.len() - 1) * stride..][..stride]);
    let mut totals = [Floats::zeroed(); N];
    for span in 0..stride / F::SPAN_WORDS {
        let spans: [&[u32]; N] = from_fn(|index| &inputs[index][span * F::SPAN_WORDS..][..F::SPAN_WORDS]);
        let mut products = [Floats::zeroed(); N];
        for group in 0..F::SPAN / F::GROUP {
            let parts = from_fn(|index| &spans[index][1 + group * (1 + F::QUADS)..][..1 + F::QUADS]);
            let group = source.group(span / F::SPANS, span % F::SPANS * (F::SPAN / F::GROUP) + group);
            multiply_group::<F, D, N>(group, parts, &mut products);
        }
        for index in 0..N {
            totals[index] = products[index].mul_add(cast(Words::splat(spans[index][0])), totals[index]);
        }
    }
    outputs.iter_mut().zip(totals).for_each(|(output, total)| *output = total);
}

#[inline(never)]
fn encode<F: Quantised>(input: &[Floats], encoded: &mut [u32]) {
    for (values, span) in input.chunks_exact(F::SPAN / LANES).zip(encoded.chunks_exact_mut(F::SPAN_WORDS)) {
        let magnitudes = values.iter().map(|&values| cast(cast::<_, Words>(values) & 0x7fff_ffff));
        // Zero, unless some value is not finite: then it spoils the scale, and so reaches the output.
        let poison = values.iter().fold(Floats::zeroed(), |sum, &values| values.mul_add(Floats::zeroed(), sum)).sum();
        let largest = magnitudes.fold(Floats::zeroed(), Floats::max).greatest();
        span[0] = (largest / 127.0 + poison).to_bits();

        let factor = Floats::splat((127.0 / largest).min(f32::MAX));
        let mut rounded = [[0; LANES]; LONGEST_SPAN / LANES];
        rounded.iter_mut().zip(values).for_each(|(rounded, &values)| *rounded = (values * factor).round_to_bytes());
        let groups = rounded.as_flattened().chunks_exact(F::GROUP);
        for (rounded, group) in groups.zip(span[1..].chunks_exact_mut(1 + F::QUADS)) {
            // Unsigned bytes add up in one instruction.
            let biased: u32 = rounded.iter().map(|&value| u32::from(value as u8 ^ 0x80)).sum();
            let negated = 128 * F::GROUP as i32 - biased as i32;
            group[0] = F::ZERO.map_or((negated as f32).to_bits(), |zero| (negated * i32::from(zero)) as u32);
            cast_slice_mut(&mut group[1..]).copy_from_slice(rounded);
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

    fn encode(&self, input: &[Floats], encoded: &mut [u32]) {
        encode::<F>(input, encoded);
    }

    fn uses_panel(&self, inputs: usize) -> bool {
        inputs.div_ceil(TILE) >= F::PANEL_FROM
    }

    fn multiply(&self, strip: &[Bytes], inputs: &[u32], panel: &mut Vec<Words>, outputs: &mut [Floats]) {
        let columns = strip.len() / F::BLOCK_BYTES * F::BLOCK;
        let stride = self.encoded_words(columns);
        let packed = Packed::<F>(strip, PhantomData);
        let direct = !self.uses_panel(outputs.len());
        let tiles = inputs.chunks(TILE * stride).zip(outputs.chunks_mut(TILE));
        if direct {
            return tiles.for_each(|(inputs, outputs)| tile::<F, D>(&packed, inputs, outputs));
        }
        let groups = columns / F::GROUP;
        panel.resize(panel.len().max(groups * F::PANEL_VECTORS), Words::zeroed());
        decode(&packed, &mut panel[..groups * F::PANEL_VECTORS]);
        let (ahead, pace) =
            (strip.as_ptr_range().end.cast(), F::GROUP_BYTES.div_ceil(F::FETCHES * tiles.len()).min(64));
        let mut panel = Panel::<F> { vectors: panel, ahead, pace, format: PhantomData };
        for (inputs, outputs) in tiles {
            tile::<F, D>(&panel, inputs, outputs);
            panel.ahead = panel.ahead.wrapping_add(groups * F::FETCHES * pace);
        }
    }
}
