//! Attention, plain and latent.

use super::math::{add_scaled, dot, normalize, softmax};
use super::{Memory, Weights};
use crate::plan::{Attention, Keys, LatentAttention, Norm, Rope, sigmoid};

impl Weights {
    /// `memories` end with the block's own.
    pub fn attend(&self, block: &Attention, stream: &[f32], position: usize, memories: &mut [Memory]) -> Vec<f32> {
        let (input, size) = (normalize(&block.norm, stream), block.head_size);
        let heads = |matrix, norm: &Option<Norm>| {
            let heads = self.apply(matrix, &input);
            norm.as_ref().map(|norm| normalize(norm, &heads)).unwrap_or(heads)
        };
        let rotated = |heads| rotate(&block.rope, position, size, heads);
        let memory = match &block.keys {
            Keys::Of(step) => &memories[*step],
            Keys::Own(own) => {
                let memory = memories.last_mut().expect("the block has one");
                memory.keys.push(rotated(heads(&own.key, &own.key_norm)));
                memory.values.push(heads(&own.value, &own.value_norm));
                memory
            }
        };

        let seen = block.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1;
        let mut mixed = Vec::new();
        for (head, query) in rotated(heads(&block.query, &block.query_norm)).chunks(size).enumerate() {
            let start = head / (block.heads / block.kv_heads) * size;
            let scores = memory.keys[seen.clone()].iter().map(|keys| block.scale * dot(query, &keys[start..][..size]));
            let scores: Vec<_> = scores.chain(block.sinks.as_ref().map(|sinks| sinks[head])).collect();
            mixed.extend(weigh(&scores, memory.values[seen.clone()].iter().map(|values| &values[start..]), size));
        }
        if let Some(gate) = &block.gate {
            mixed.iter_mut().zip(self.apply(gate, &input)).for_each(|(value, gate)| *value *= sigmoid(gate));
        }
        self.apply(&block.output, &mixed)
    }

    pub fn attend_latently(&self, block: &LatentAttention, stream: &[f32], memory: &mut Memory) -> Vec<f32> {
        let (input, position, rotary) = (normalize(&block.norm, stream), memory.keys.len(), block.rotary_key.rows());
        let rotated = |matrix, input: &[f32]| rotate(&block.rope, position, rotary, self.apply(matrix, input));
        let latent = normalize(&block.latent_norm, &self.apply(&block.latent, &input));
        memory.keys.push([latent, rotated(&block.rotary_key, &input)].concat());

        let low_rank = normalize(&block.query_norm, &self.apply(&block.query_down, &input));
        let (queries, rotary_queries) = (self.apply(&block.query, &low_rank), rotated(&block.rotary_query, &low_rank));
        let mut mixed = Vec::new();
        for (head, parts) in queries.chunks(block.key_up.columns()).zip(rotary_queries.chunks(rotary)).enumerate() {
            let query = [&self.apply_one_of(&block.key_up, head, parts.0), parts.1].concat();
            let scores: Vec<_> = memory.keys.iter().map(|key| block.scale * dot(&query, key)).collect();
            let latent = weigh(&scores, memory.keys.iter().map(Vec::as_slice), block.latent.rows());
            mixed.extend(self.apply_one_of(&block.value_up, head, &latent));
        }
        self.apply(&block.output, &mixed)
    }
}

/// The first `size` of each of `values`, weighed by the softmax of `scores`.
fn weigh<'a>(scores: &[f32], values: impl Iterator<Item = &'a [f32]>, size: usize) -> Vec<f32> {
    let mut sum = vec![0.0; size];
    softmax(scores).into_iter().zip(values).for_each(|(share, value)| add_scaled(&mut sum, share, value));
    sum
}

fn rotate(rope: &Rope, position: usize, head_size: usize, mut heads: Vec<f32>) -> Vec<f32> {
    for (pair, frequency) in rope.frequencies.iter().enumerate() {
        let (sin, cos) = (position as f32 * frequency).sin_cos();
        let (i, j) = rope.pair(pair);
        for head in heads.chunks_mut(head_size) {
            let (x, y) = (head[i] * rope.magnitude, head[j] * rope.magnitude);
            (head[i], head[j]) = (x * cos - y * sin, x * sin + y * cos);
        }
    }
    heads
}
