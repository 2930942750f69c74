//! Gated delta nets. A task takes one value head through the tokens of one span.

use std::ops::Range;

use anyhow::Result;
use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, must_cast};
use kiln_abi::{Fork, Options};
use kiln_model::plan::{Activation, DeltaNet, sigmoid};

use super::{Pass, Workspace};
use crate::kernels::delta_net::{Head, Recent, STRIPS, State, Taps};
use crate::kernels::{Floats, LANES, elementwise};
use crate::multiplier::{Outputs, Route};
use crate::pages::Pages;
use crate::residual::normalize;
use crate::{first_of, picked, spans};

const SIZE: usize = DeltaNet::HEAD_SIZE;

pub struct States {
    /// By sequence, then by value head.
    heads: Pages<HeadMemory>,
    value_heads: usize,
    /// The convolution, for each vector of channels.
    taps: Vec<Taps>,
}

/// Each value head convolves its query and key for itself, which costs little, so that tasks share nothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HeadMemory {
    state: State,
    recent: [Recent; 3],
}

struct Task<'a> {
    head: usize,
    tokens: Range<usize>,
    starts_anew: bool,
    results: &'a mut [Head],
}

impl States {
    pub fn bytes(block: &DeltaNet, options: &Options) -> usize {
        options.sequences as usize * block.value_heads * size_of::<HeadMemory>()
    }

    pub fn new(block: &DeltaNet, options: &Options) -> Result<Self> {
        let transposed = |channels: &[[f32; DeltaNet::TAPS]; LANES]| -> Taps {
            std::array::from_fn(|tap| must_cast(channels.map(|taps| taps[tap])))
        };
        Ok(Self {
            heads: Pages::new(options.sequences as usize * block.value_heads, "one layer's state")?,
            value_heads: block.value_heads,
            taps: block.convolution.as_chunks().0.iter().map(transposed).collect(),
        })
    }

    pub fn fork(&mut self, Fork { from, to, .. }: Fork) {
        let [from, to] = [from, to].map(|sequence| sequence as usize * self.value_heads);
        self.heads.copy_within(from..from + self.value_heads, to);
    }
}

impl Pass<'_> {
    pub(super) fn delta_net(self, block: &DeltaNet, states: &mut States) {
        let Workspace { multiplier, residual, outputs, recalled, .. } = self.workspace;
        let (tokens, heads) = (residual.tokens(), block.value_heads);
        let input = |token, row: &mut [Floats]| residual.normalized(&block.norm, token, row);
        let matrices = [&block.query, &block.key, &block.value, &block.gate, &block.strength, &block.decay];
        multiplier.multiply(matrices, &Route::direct(tokens), &input, outputs.each_mut());

        // Results lie by head, then by token.
        let (recalled, mut tasks) = (first_of(recalled, heads * tokens), Vec::new());
        for (head, mut rest) in recalled.chunks_mut(tokens).enumerate() {
            for (span, tokens) in spans(self.chunk) {
                let results = rest.split_off_mut(..tokens.len()).expect("the spans cover the tokens");
                let task = Task { head, tokens, starts_anew: span.position == 0, results };
                tasks.push((span.sequence as usize * heads + head, task));
            }
        }
        tasks.sort_unstable_by_key(|&(place, _)| place);
        let (places, tasks): (Vec<_>, Vec<_>) = tasks.into_iter().unzip();
        let memories = picked(states.heads.iter_mut(), places.into_iter());
        multiplier.threads.for_each(memories.zip(tasks), |(memory, task), _| {
            task.run(block, &states.taps, outputs, memory);
        });

        let gathered = |token: usize, row: &mut [Floats]| {
            row.as_chunks_mut().0.iter_mut().zip(recalled.chunks(tokens)).for_each(|(head, all)| *head = all[token]);
        };
        let [result, ..] = outputs;
        multiplier.multiply([&block.output], &Route::direct(tokens), &gathered, [result]);
        residual.add(self.post, &mut multiplier.threads, |token, row| result.copy_row(token, row));
    }
}

impl Task<'_> {
    fn run(&mut self, block: &DeltaNet, taps: &[Taps], outputs: &[Outputs; 6], memory: &mut HeadMemory) {
        let [.., gates, strengths, decays] = outputs;
        if self.starts_anew {
            bytemuck::write_zeroes(memory);
        }
        let heads = [block.key_head(self.head), block.key_head(self.head), self.head];
        for (token, result) in self.tokens.clone().zip(self.results.iter_mut()) {
            let mut inputs: [Head; 3] = std::array::from_fn(|kind| {
                let taps = &taps[(kind * block.key_heads + heads[kind]) * STRIPS..];
                memory.recent[kind].convolve(&head_of(&outputs[kind], token, heads[kind]), taps)
            });
            for (input, length) in inputs.iter_mut().zip([(SIZE as f32).sqrt().recip(), 1.0]) {
                let scale = length / (elementwise::sum_of_squares(cast_slice(input)) + block.head_norm.epsilon).sqrt();
                *input = input.map(|vector| vector * Floats::splat(scale));
            }
            let [strength, decay] = [strengths, decays].map(|outputs| outputs.value(token, self.head));
            let mut recalled = memory.state.step(&inputs, block.kept(self.head, decay), sigmoid(strength));
            normalize(&block.head_norm, &mut recalled);
            *result = head_of(gates, token, self.head);
            elementwise::activate(Activation::SILU, result, &recalled);
        }
    }
}

fn head_of(outputs: &Outputs, token: usize, head: usize) -> Head {
    let mut values = Head::zeroed();
    outputs.copy_part(token, head * SIZE, cast_slice_mut(&mut values));
    values
}
