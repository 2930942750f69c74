//! The inner loops: a strip times as many inputs as the registers can hold sums for.

use std::array::{from_fn, from_mut};
use std::hint::black_box;

use bytemuck::{Zeroable, must_cast as cast};

use super::source::{Source, Span};
use super::{Scheme, input};
use crate::kernels::vector::{Dot, Floats, TILE, Words, prefetch_all};

/// From so many columns on, a chunk's inputs outgrow a core's own caches, and each tile fetches the next one's.
const LONG_ROW: usize = 4096;

/// Sets `outputs` to a strip times up to `TILE` inputs.
pub fn tile<S: Scheme>(source: impl Source, inputs: &[u32], outputs: &mut [Floats]) {
    let stride = input::words::<S>(source.span_count());
    match outputs.len() {
        1 => tile_of::<S, 1>(source, inputs, stride, outputs),
        2 | 3 => tile_of::<S, 3>(source, inputs, stride, outputs),
        _ => tile_of::<S, TILE>(source, inputs, stride, outputs),
    }
    for (input, output) in inputs.chunks(stride).zip(outputs) {
        for (span, remainder) in input::remainders::<S>(input, source.span_count()) {
            for weights in source.spans(span..span + 1) {
                add_span::<S, 1>(weights, [remainder], from_mut(output));
            }
        }
    }
}

/// Where there are fewer than `N` inputs, the last is repeated.
#[inline(never)]
fn tile_of<S: Scheme, const N: usize>(source: impl Source, inputs: &[u32], stride: usize, outputs: &mut [Floats]) {
    // A vector on the stack makes the compiler align it. Otherwise, the registers that it spills straddle cache lines.
    black_box(Floats::zeroed());
    let spans = source.span_count();
    let input =
        |index: usize| &input::rounded(&inputs[index.min(outputs.len() - 1) * stride..])[..spans * S::SPAN_WORDS];
    let inputs: [&[u32]; N] = from_fn(input);
    let mut totals = [Floats::zeroed(); N];
    for (weights, span) in source.spans(0..spans).zip(0..spans) {
        let words = span * S::SPAN_WORDS..(span + 1) * S::SPAN_WORDS;
        if N == TILE && spans * S::SPAN >= LONG_ROW {
            for input in inputs {
                prefetch_all(input.as_ptr().wrapping_add(TILE * stride + words.start).cast(), 4 * S::SPAN_WORDS);
            }
        }
        // SAFETY: each input holds as many spans. To check that again would cost several percent.
        add_span::<S, N>(weights, inputs.map(|input| unsafe { input.get_unchecked(words.clone()) }), &mut totals);
    }
    outputs.iter_mut().zip(totals).for_each(|(output, total)| *output = total);
}

#[inline(always)]
fn add_span<S: Scheme, const N: usize>(weights: impl Span, inputs: [&[u32]; N], totals: &mut [Floats; N]) {
    let word = |index: usize, run: usize, word: usize| Words::splat(inputs[index][1 + run * (1 + S::QUADS) + word]);
    let mut sums = [Words::zeroed(); N];
    for run in 0..S::RUNS {
        let corrected = !S::HAS_MINIMUMS && !S::SIGNED;
        let mut partials: [Words; N] = from_fn(|index| if corrected { word(index, run, 0) } else { Words::zeroed() });
        unrolled!(pair < S::QUADS / 2 => {
            for (quad, codes) in (2 * pair..).zip(weights.codes(run, 2 * pair)) {
                for (index, partial) in partials.iter_mut().enumerate() {
                    *partial = S::Dot::step(*partial, codes, word(index, run, 1 + quad));
                }
            }
        });
        let factor = weights.factor(run);
        sums = from_fn(|index| S::Dot::add_run(sums[index], partials[index], factor));
    }

    let unit = weights.unit();
    for (index, total) in totals.iter_mut().enumerate() {
        *total = S::Dot::total(sums[index], unit).mul_add(cast(Words::splat(inputs[index][0])), *total);
    }
    for run in 0..if S::HAS_MINIMUMS { S::RUNS } else { 0 } {
        let minimum = weights.minimum(run);
        *totals = from_fn(|index| minimum.mul_add(cast(word(index, run, 0)), totals[index]));
    }
}
