//! The inner loops: a strip times as many inputs as the registers can hold sums for.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{Zeroable, must_cast as cast};

use super::source::{Group, Source};
use super::{Sizes, input};
use crate::kernels::block::Quantised;
use crate::kernels::vector::{Dot, Floats, TILE, Words};

/// Adds to `outputs` a strip times up to `TILE` inputs.
pub fn tile<F: Quantised, D: Dot>(source: impl Source, inputs: &[u32], outputs: &mut [Floats]) {
    let stride = inputs.len() / outputs.len();
    let spans = input::spans::<F>(stride);
    let mut add = |inputs, spans| match outputs.len() {
        1 => tile_of::<F, D, 1>(source, inputs, stride, spans, outputs),
        2 | 3 => tile_of::<F, D, 3>(source, inputs, stride, spans, outputs),
        _ => tile_of::<F, D, TILE>(source, inputs, stride, spans, outputs),
    };
    add(inputs, 0..spans);
    input::for_each_refined(inputs, stride, spans, |span| add(&inputs[spans * F::SPAN_WORDS..], span..span + 1));
}

/// Where there are fewer than `N` inputs, the last is repeated.
#[inline(never)]
fn tile_of<F: Quantised, D: Dot, const N: usize>(
    source: impl Source,
    inputs: &[u32],
    stride: usize,
    spans: Range<usize>,
    outputs: &mut [Floats],
) {
    let length = spans.end * F::SPAN_WORDS;
    let inputs: [&[u32]; N] = from_fn(|index| &inputs[index.min(outputs.len() - 1) * stride..][..length]);
    let mut totals = [Floats::zeroed(); N];
    for span in spans {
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
    outputs.iter_mut().zip(totals).for_each(|(output, total)| *output = *output + total);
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

/// Whether codes must be made signed, by taking off a zero of 128. They then need no correction.
const fn centred<F: Quantised, D: Dot>() -> bool {
    assert!(F::LARGEST < 128 || matches!(F::ZERO, Some(128)));
    D::SIGNED_CODES && F::LARGEST >= 128
}
