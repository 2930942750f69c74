//! The gated delta net.

use super::math::{add_scaled, dot, normalize, scaled};
use super::{Memory, Weights};
use crate::plan::{Activation, DeltaNet, sigmoid};

const SIZE: usize = DeltaNet::HEAD_SIZE;

impl Weights {
    pub fn recur(&self, block: &DeltaNet, stream: &[f32], memory: &mut Memory) -> Vec<f32> {
        let input = normalize(&block.norm, stream);
        let project = |matrix| self.apply(matrix, &input);
        if memory.keys.is_empty() {
            memory.state = vec![0.0; block.value_heads * SIZE * SIZE];
        }
        memory.keys.push([&block.query, &block.key, &block.value].map(project).concat());
        let convolve = |(channel, taps): (usize, &[f32; DeltaNet::TAPS])| {
            let sum = taps.iter().rev().zip(memory.keys.iter().rev()).map(|(tap, seen)| tap * seen[channel]).sum();
            Activation::SILU.apply(sum, 1.0)
        };
        let channels: Vec<_> = block.convolution.iter().enumerate().map(convolve).collect();
        let heads: Vec<_> = channels.chunks(SIZE).collect();
        let unit = |head: &[f32]| scaled((dot(head, head) + block.head_norm.epsilon).sqrt().recip(), head);

        let [gates, strengths, decays] = [&block.gate, &block.strength, &block.decay].map(project);
        let mut results = Vec::new();
        for (head, state) in memory.state.chunks_mut(SIZE * SIZE).enumerate() {
            let [query, key] = [0, block.key_heads].map(|first| unit(heads[first + block.key_head(head)]));
            let kept = block.kept(head, decays[head]);
            state.iter_mut().for_each(|value| *value *= kept);
            let mut surprise = heads[2 * block.key_heads + head].to_vec();
            add_scaled(&mut surprise, -1.0, &recall(state, &key));
            for (row, key) in state.chunks_mut(SIZE).zip(key) {
                add_scaled(row, key * sigmoid(strengths[head]), &surprise);
            }
            results.extend(scaled((SIZE as f32).sqrt().recip(), &recall(state, &query)));
        }
        let results = normalize(&block.head_norm, &results).into_iter().zip(gates);
        self.apply(
            &block.output,
            &results.map(|(result, gate)| Activation::SILU.apply(gate, result)).collect::<Vec<_>>(),
        )
    }
}

/// The row vector `cue` times the state.
fn recall(state: &[f32], cue: &[f32]) -> Vec<f32> {
    let mut sum = vec![0.0; SIZE];
    state.chunks(SIZE).zip(cue).for_each(|(row, &cue)| add_scaled(&mut sum, cue, row));
    sum
}
