//! Flash attention over an f16 cache, for the query heads that share one key and value head.
//!
//! The cache is in pages. Within one, the keys are a matrix with a row for each position, and the values a matrix with
//! a row for each dimension, both in strips. Scoring and mixing are thus the product that F16 weights use.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::float::accumulate;
use super::vector::{Floats, LANES, TILE};

/// The positions in a page.
pub const PAGE: usize = 256;

/// One column of a strip of a page.
pub type Column = [f16; LANES];

/// The length of one head's page.
pub fn page_columns(key_size: usize, value_size: usize) -> usize {
    key_columns(key_size) + value_size.div_ceil(LANES) * PAGE
}

fn key_columns(key_size: usize) -> usize {
    PAGE / LANES * key_size
}

/// Stores the key and the value of position `slot` of a page.
pub fn store(page: &mut [Column], slot: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = page.split_at_mut(key_columns(key.len()));
    for (key, keys) in key.chunks(LANES).zip(keys[slot / LANES * key.len()..].chunks_mut(LANES)) {
        let halves = &mut [f16::ZERO; LANES][..key.len()];
        halves.convert_from_f32_slice(key);
        keys.iter_mut().zip(halves).for_each(|(column, half)| column[slot % LANES] = *half);
    }
    for (value, values) in value.chunks(LANES).zip(values.chunks_mut(PAGE)) {
        values[slot][..value.len()].convert_from_f32_slice(value);
    }
}

/// Some queries' weighted sums of the values of the pages seen so far.
#[derive(Default)]
pub struct Mix {
    /// By strip of dimensions, then by query.
    sums: Vec<Floats>,
    softmax: Vec<Softmax>,
}

/// One query's weights are `exp(score - highest)`, and add up to `total`.
#[derive(Clone, Copy)]
struct Softmax {
    highest: f32,
    total: f32,
}

impl Mix {
    /// Attends `queries`, which are already scaled, to `pages`, each with its first position. Query `i` sees
    /// the positions `seen(i)`, neither of whose ends falls as `i` grows.
    pub fn attend<'a>(
        &mut self,
        queries: &[f32],
        [key_size, value_size]: [usize; 2],
        pages: impl Iterator<Item = (usize, &'a [Column])>,
        seen: impl Fn(usize) -> Range<usize>,
    ) {
        let count = queries.len() / key_size;
        self.sums.clear();
        self.sums.resize(count * value_size.div_ceil(LANES), Floats::zeroed());
        self.softmax.clear();
        self.softmax.resize(count, Softmax { highest: f32::MIN, total: 0.0 });
        let mut weights = [[Floats::zeroed(); PAGE / LANES]; TILE];
        for (start, page) in pages {
            let (keys, values) = page.split_at(key_columns(key_size));
            let slot = |position: usize| position.saturating_sub(start).min(PAGE);
            for tile in (0..count).step_by(TILE).map(|first| first..count.min(first + TILE)) {
                let slots = slot(seen(tile.start).start)..slot(seen(tile.end - 1).end);
                let strips = slots.start / LANES..slots.end.div_ceil(LANES);
                for strip in strips.clone() {
                    let scores = &mut [Floats::zeroed(); TILE][..tile.len()];
                    let keys = &keys[strip * key_size..][..key_size];
                    accumulate(keys, &queries[tile.start * key_size..], key_size, scores);
                    weights.iter_mut().zip(scores).for_each(|(weights, scores)| weights[strip] = *scores);
                }
                for (query, scores) in tile.clone().zip(&mut weights) {
                    let (lanes, Range { start, end }) = (cast_slice_mut(&mut scores[..strips.end]), seen(query));
                    lanes[strips.start * LANES..slot(start)].fill(f32::NEG_INFINITY);
                    lanes[slot(end)..].fill(f32::NEG_INFINITY);
                    self.weigh(query, &mut scores[strips.clone()]);
                }
                let weights = &cast_slice(&weights)[slots.start..];
                for (values, sums) in values.chunks(PAGE).zip(self.sums.chunks_mut(count)) {
                    accumulate(&values[slots.clone()], weights, PAGE, &mut sums[tile.clone()]);
                }
            }
        }
    }

    /// Turns a query's scores into weights, and rescales what it has so far if a score is its highest yet.
    fn weigh(&mut self, query: usize, scores: &mut [Floats]) {
        let count = self.softmax.len();
        let Softmax { highest: before, total } = self.softmax[query];
        let highest = scores.iter().fold(Floats::splat(before), |highest, &score| highest.max(score)).greatest();
        let mut added = Floats::zeroed();
        for score in scores {
            *score = (*score - Floats::splat(highest)).exp();
            added = added + *score;
        }
        let decay = Floats::splat(before - highest).exp();
        self.sums[query..].iter_mut().step_by(count).for_each(|sum| *sum = *sum * decay);
        self.softmax[query] = Softmax { highest, total: total * decay.lanes()[0] + added.sum() };
    }

    /// Writes a query's result, from the mixes of all parts of its positions. `sink` is one more score.
    pub fn merge(parts: &[Self], query: usize, sink: f32, head: &mut [f32]) {
        let highest = parts.iter().map(|part| part.softmax[query].highest).fold(sink, f32::max);
        let share = |part: &Self| (part.softmax[query].highest - highest).exp();
        let total =
            parts.iter().fold((sink - highest).exp(), |sum, part| sum + part.softmax[query].total * share(part));
        head.fill(0.0);
        for part in parts {
            let scale = share(part) / total;
            for (head, sums) in head.chunks_mut(LANES).zip(part.sums[query..].iter().step_by(part.softmax.len())) {
                head.iter_mut().zip(sums.lanes()).for_each(|(value, sum)| *value += scale * sum);
            }
        }
    }
}
