//! Gated delta nets (see `kernels/cuda/delta_net/`).

use anyhow::Result;
use kiln_abi::Span;

use super::lane::Output;
use super::matvec::Input;
use super::{Parts, Pass, Run};
use crate::driver::Address;
use crate::model::{DeltaNet, Norm, Post};
use crate::scratch::Scratch;

#[repr(C)]
#[derive(Clone, Copy)]
struct Net {
    states: Address,
    history: Address,
    places: Address,
    projections: Address,
    taps: Address,
    decay_rates: Address,
    output: Address,
    norm: Norm,
    key_heads: u32,
    value_heads: u32,
    neighbours: u32,
    strengths_at: u32,
    decays_at: u32,
    token_stride: u32,
    output_stride: u32,
}

#[repr(C)]
struct StepArguments {
    net: Net,
    first_token: u32,
}

#[repr(C)]
struct SpanArguments {
    net: Net,
    mixed: Address,
    results: Address,
    sequence: u32,
    position: u32,
    first_token: u32,
    tokens: u32,
}

impl Pass<'_> {
    pub(super) fn delta_net(&self, block: &DeltaNet, pending: Parts, post: Option<Post>) -> Result<Parts> {
        let Scratch { sums, attended, spare: [mixed, results], .. } = *self.scratch;
        self.multiply(&block.inputs, self.stream_input(block.norm, pending)?, Output::Store(sums))?;
        let (net, heads) = (self.net(block), block.value_heads);
        let kernel = |stage: &str| self.kernels.get(&format!("delta_{stage}"));
        let (mix, recur, finish) = (kernel("mix")?, kernel("recur")?, kernel("finish")?);
        for (run, first_token) in self.runs() {
            match run {
                Run::Steps(count) => self.run("delta_step", [heads, count, 1], StepArguments { net, first_token })?,
                Run::Prompt(Span { sequence, position, length: tokens, .. }) => {
                    let arguments = SpanArguments { net, mixed, results, sequence, position, first_token, tokens };
                    mix.launch(self.stream()?, [tokens as usize, mix.blocks_for(block.slots()), 1], &arguments)?;
                    recur.launch(self.stream()?, [recur.blocks_for(DeltaNet::HEAD_SIZE), heads, 1], &arguments)?;
                    finish.launch(self.stream()?, [tokens as usize, finish.blocks_for(heads), 1], &arguments)?;
                }
            }
        }
        self.conclude(&block.output, Input::Ready(attended), None, post)
    }

    fn net(&self, block: &DeltaNet) -> Net {
        Net {
            states: block.states,
            history: block.history,
            places: self.scratch.places,
            projections: self.scratch.sums,
            taps: block.taps,
            decay_rates: block.decay_rates,
            output: self.scratch.attended,
            norm: block.head_norm,
            key_heads: block.key_heads as u32,
            value_heads: block.value_heads as u32,
            neighbours: block.neighbours as u32,
            strengths_at: block.inputs.starts[4] as u32,
            decays_at: block.inputs.starts[5] as u32,
            token_stride: block.inputs.rows() as u32,
            output_stride: block.output.stride() as u32,
        }
    }
}
