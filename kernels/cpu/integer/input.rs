//! Inputs rounded to 8 bits.
//!
//! An input is encoded in *spans* that share a scale. A span holds that scale and then, for each run of weights, a
//! word that corrects for the format's zero or minimum, and the run's rounded values.
//!
//! Real models' inputs have a few outliers, whose spans are rounded coarsely and cause most of the error. Such a span
//! is *refined*: what its rounding left over is encoded too. So an input is a count of such remainders, its spans, and
//! then the remainders, each after the index of its span.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, must_cast as cast};

use super::{LONGEST_SPAN, Scheme};
use crate::kernels::block::Quantised;
use crate::kernels::vector::{Dot, Floats, LANES, Words};

/// A span is refined if its scale is this many times the input's mean. So at most one in as many can be.
const COARSE: usize = 2;

/// The size of an encoded input of so many spans.
pub fn words<S: Scheme>(spans: usize) -> usize {
    1 + spans * S::SPAN_WORDS + spans / COARSE * (1 + S::SPAN_WORDS)
}

/// The spans of an encoded input, and whatever follows them.
pub fn rounded(input: &[u32]) -> &[u32] {
    &input[1..]
}

/// The remainders of an encoded input, each with the index of its span.
#[inline(always)]
pub fn remainders<S: Scheme>(input: &[u32], spans: usize) -> impl ExactSizeIterator<Item = (usize, &[u32])> {
    let remainders = rounded(input)[spans * S::SPAN_WORDS..].chunks_exact(1 + S::SPAN_WORDS);
    remainders.take(input[0] as usize).map(|remainder| (remainder[0] as usize, &remainder[1..]))
}

#[inline(never)]
pub fn encode<S: Scheme>(input: &[Floats], encoded: &mut [u32]) {
    let values = input.chunks_exact(S::SPAN / LANES);
    let (count, rest) = encoded.split_first_mut().expect("there is room for the count");
    let (spans, remainders) = rest.split_at_mut(values.len() * S::SPAN_WORDS);
    let mut scales = 0.0;
    for (values, span) in values.clone().zip(spans.chunks_exact_mut(S::SPAN_WORDS)) {
        encode_span::<S>(values, span);
        scales += f32::from_bits(span[0]);
    }

    let limit = COARSE as f32 * scales / values.len() as f32;
    let spans = (0..).zip(values.zip(spans.chunks_exact(S::SPAN_WORDS)));
    let coarse = spans.filter(|(_, (_, span))| f32::from_bits(span[0]) > limit);
    *count = 0;
    for ((index, (values, span)), remainder) in coarse.zip(remainders.chunks_exact_mut(1 + S::SPAN_WORDS)) {
        remainder[0] = index;
        encode_remainder::<S>(values, span, &mut remainder[1..]);
        *count += 1;
    }
}

fn encode_remainder<S: Scheme>(values: &[Floats], span: &[u32], remainder: &mut [u32]) {
    let mut left = [Floats::zeroed(); LONGEST_SPAN / LANES];
    let left = &mut left[..values.len()];
    left.copy_from_slice(values);
    let runs = cast_slice_mut::<_, f32>(left).chunks_exact_mut(S::RUN);
    for (left, run) in runs.zip(span[1..].chunks_exact(1 + S::QUADS)) {
        for (left, &rounded) in left.iter_mut().zip(cast_slice::<_, i8>(&run[1..])) {
            *left -= f32::from_bits(span[0]) * f32::from(rounded);
        }
    }
    encode_span::<S>(left, remainder);
}

#[inline(always)]
fn encode_span<S: Scheme>(values: &[Floats], span: &mut [u32]) {
    let magnitudes = values.iter().map(|&values| cast(cast::<_, Words>(values) & 0x7fff_ffff));
    // Zero, unless some value is not finite: then it spoils the scale, and so reaches the output.
    let poison = values.iter().fold(Floats::zeroed(), |sum, &values| values.mul_add(Floats::zeroed(), sum)).sum();
    let largest = magnitudes.fold(Floats::zeroed(), Floats::max).greatest();
    let scale = largest / 127.0 + poison;
    span[0] = scale.to_bits();

    let factor = Floats::splat((127.0 / largest).min(f32::MAX));
    let mut rounded = [[0; LANES]; LONGEST_SPAN / LANES];
    rounded.iter_mut().zip(values).for_each(|(rounded, &values)| *rounded = (values * factor).round_to_bytes());
    let runs = rounded.as_flattened().chunks_exact(S::RUN);
    for (rounded, run) in runs.zip(span[1..].chunks_exact_mut(1 + S::QUADS)) {
        run[0] = correction::<S>(rounded, scale);
        cast_slice_mut(&mut run[1..]).copy_from_slice(rounded);
    }
}

/// What the run's minimum is to be multiplied by, or else the partial sum that takes off the format's zero.
#[inline(always)]
fn correction<S: Scheme>(rounded: &[i8], scale: f32) -> u32 {
    // Made unsigned, bytes add up in one instruction, and halves two at a time.
    let negated = || 128 * S::RUN as i32 - rounded.iter().map(|&value| i32::from(value as u8 ^ 0x80)).sum::<i32>();
    match S::Format::ZERO {
        None => (negated() as f32 * scale).to_bits(),
        Some(zero) if S::Dot::IN_HALVES => {
            let words = rounded.as_chunks::<4>().0.iter().map(|&word| cast::<_, u32>(word) ^ 0x8080_8080);
            let sums: u32 = words.map(|word| (word & 0x00ff_00ff) + (word >> 8 & 0x00ff_00ff)).sum();
            cast(cast::<_, [i16; 2]>(sums).map(|sum| (64 * S::RUN as i16 - sum) * i16::from(zero)))
        }
        Some(zero) => (negated() * i32::from(zero)) as u32,
    }
}
