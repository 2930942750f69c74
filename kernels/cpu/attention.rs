//! Flash attention over an f16 cache, for the query heads that share one key and value head.
//!
//! The cache is in pages. Within one, the keys are a matrix with a row for each position, and the values a matrix with
//! a row for each dimension, both in strips. Scoring and mixing are thus the product that F16 weights use.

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
pub fn page_columns(head_size: usize) -> usize {
    key_columns(head_size) + head_size.div_ceil(LANES) * PAGE
}

fn key_columns(head_size: usize) -> usize {
    PAGE / LANES * head_size
}

/// Stores the key and the value of position `slot` of a page.
pub fn store(page: &mut [Column], slot: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = page.split_at_mut(key_columns(key.len()));
    let keys = keys[slot / LANES * key.len()..].chunks_mut(LANES);
    for ((key, value), (keys, values)) in
        key.chunks(LANES).zip(value.chunks(LANES)).zip(keys.zip(values.chunks_mut(PAGE)))
    {
        let halves = &mut [f16::ZERO; LANES][..key.len()];
        halves.convert_from_f32_slice(key);
        keys.iter_mut().zip(halves).for_each(|(column, half)| column[slot % LANES] = *half);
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
    /// the positions before `horizon(i)`, which never falls as `i` grows.
    pub fn attend<'a>(
        &mut self,
        queries: &[f32],
        head_size: usize,
        pages: impl Iterator<Item = (usize, &'a [Column])>,
        horizon: impl Fn(usize) -> usize,
    ) {
        let count = queries.len() / head_size;
        self.sums.clear();
        self.sums.resize(count * head_size.div_ceil(LANES), Floats::zeroed());
        self.softmax.clear();
        self.softmax.resize(count, Softmax { highest: f32::MIN, total: 0.0 });
        let mut weights = [[Floats::zeroed(); PAGE / LANES]; TILE];
        for (start, page) in pages {
            let (keys, values) = page.split_at(key_columns(head_size));
            let visible = |query| horizon(query).saturating_sub(start).min(PAGE);
            for tile in (0..count).step_by(TILE).map(|first| first..count.min(first + TILE)) {
                let length = visible(tile.end - 1);
                let strips = length.div_ceil(LANES);
                for (strip, keys) in keys.chunks(head_size).take(strips).enumerate() {
                    let scores = &mut [Floats::zeroed(); TILE][..tile.len()];
                    accumulate(keys, &queries[tile.start * head_size..], head_size, scores);
                    weights.iter_mut().zip(scores).for_each(|(weights, scores)| weights[strip] = *scores);
                }
                for (query, scores) in tile.clone().zip(&mut weights) {
                    cast_slice_mut(&mut scores[..strips])[visible(query)..].fill(f32::NEG_INFINITY);
                    self.weigh(query, &mut scores[..strips]);
                }
                for (values, sums) in values.chunks(PAGE).zip(self.sums.chunks_mut(count)) {
                    accumulate(&values[..length], cast_slice(&weights), PAGE, &mut sums[tile.clone()]);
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

    /// Writes a query's result, from the mixes of all parts of its positions.
    pub fn merge(parts: &[Self], query: usize, head: &mut [f32]) {
        let highest = parts.iter().map(|part| part.softmax[query].highest).fold(f32::MIN, f32::max);
        let share = |part: &Self| (part.softmax[query].highest - highest).exp();
        let total: f32 = parts.iter().map(|part| part.softmax[query].total * share(part)).sum();
        head.fill(0.0);
        for part in parts {
            let scale = share(part) / total;
            for (head, sums) in head.chunks_mut(LANES).zip(part.sums[query..].iter().step_by(part.softmax.len())) {
                head.iter_mut().zip(sums.lanes()).for_each(|(value, sum)| *value += scale * sum);
            }
        }
    }
}
