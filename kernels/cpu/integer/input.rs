//! Inputs rounded to 8 bits.
//!
//! An input is encoded in *spans* that share a scale. A span holds that scale and then, for each group of weights, a
//! word that corrects for the format's zero or minimum, and the group's rounded values.
//!
//! Real models' inputs have a few outliers, whose spans are rounded coarsely and cause most of the error. Such a span
//! is *refined*: what its rounding left over is encoded too. So the spans are followed by as many remainders, which are
//! mostly zero, and then by a mask of those that are not.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, must_cast as cast, pod_read_unaligned};

use super::{LONGEST_SPAN, Sizes};
use crate::kernels::block::Quantised;
use crate::kernels::vector::{Floats, LANES, Words};

/// A span is refined if its scale is this many times the input's mean.
const COARSE: f32 = 2.0;

/// In a very long input, a bit stands for several spans.
type Mask = u128;
const MASK_BITS: usize = Mask::BITS as usize;
const MASK_WORDS: usize = MASK_BITS / 32;

/// The size of an encoded input.
pub fn words<F: Quantised>(columns: usize) -> usize {
    2 * (columns / F::SPAN) * F::SPAN_WORDS + MASK_WORDS
}

/// How many spans an input of so many words has.
pub fn spans<F: Quantised>(words: usize) -> usize {
    (words - MASK_WORDS) / (2 * F::SPAN_WORDS)
}

/// Visits each span in which some of the inputs may have a remainder.
#[inline(always)]
pub fn for_each_refined(inputs: &[u32], words: usize, spans: usize, mut visit: impl FnMut(usize)) {
    let own = |input: &[u32]| pod_read_unaligned::<Mask>(cast_slice(&input[words - MASK_WORDS..]));
    let mut mask = inputs.chunks(words).fold(0, |mask, input| mask | own(input));
    while mask != 0 {
        (mask.trailing_zeros() as usize..spans).step_by(MASK_BITS).for_each(&mut visit);
        mask &= mask - 1;
    }
}

#[inline(never)]
pub fn encode<F: Quantised>(input: &[Floats], encoded: &mut [u32]) {
    let count = spans::<F>(encoded.len());
    let (spans, rest) = encoded.split_at_mut(count * F::SPAN_WORDS);
    let (remainders, mask_words) = rest.split_at_mut(count * F::SPAN_WORDS);
    let values = input.chunks_exact(F::SPAN / LANES);
    let mut scales = 0.0;
    for (values, span) in values.clone().zip(spans.chunks_exact_mut(F::SPAN_WORDS)) {
        encode_span::<F>(values, span);
        scales += f32::from_bits(span[0]);
    }

    remainders.fill(0);
    let (limit, mut mask): (f32, Mask) = (COARSE * scales / count as f32, 0);
    for (index, (values, span)) in values.zip(spans.chunks_exact(F::SPAN_WORDS)).enumerate() {
        if f32::from_bits(span[0]) > limit {
            encode_remainder::<F>(values, span, &mut remainders[index * F::SPAN_WORDS..][..F::SPAN_WORDS]);
            mask |= 1 << (index % MASK_BITS);
        }
    }
    mask_words.copy_from_slice(&cast::<_, [u32; MASK_WORDS]>(mask));
}

fn encode_remainder<F: Quantised>(values: &[Floats], span: &[u32], remainder: &mut [u32]) {
    let mut left = [Floats::zeroed(); LONGEST_SPAN / LANES];
    let left = &mut left[..values.len()];
    left.copy_from_slice(values);
    let groups = cast_slice_mut::<_, f32>(left).chunks_exact_mut(F::GROUP);
    for (left, group) in groups.zip(span[1..].chunks_exact(1 + F::QUADS)) {
        for (left, &rounded) in left.iter_mut().zip(cast_slice::<_, i8>(&group[1..])) {
            *left -= f32::from_bits(span[0]) * f32::from(rounded);
        }
    }
    encode_span::<F>(left, remainder);
}

#[inline(always)]
fn encode_span<F: Quantised>(values: &[Floats], span: &mut [u32]) {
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
