//! A gated delta net on the card, and what it remembers (see `kernels/cuda/delta_net/net.cuh`).

use anyhow::Result;
use kiln_model::plan;

use super::weights::padded;
use super::{Norm, Placer, Weights};
use crate::driver::Address;

pub struct DeltaNet {
    pub norm: Norm,
    /// Queries, keys, values, gates, strengths and decays.
    pub inputs: Weights,
    pub output: Weights,
    pub states: Address,
    pub history: Address,
    /// Of each of those two, for one sequence.
    pub sequence_bytes: [usize; 2],
    pub taps: Address,
    pub decay_rates: Address,
    pub head_norm: Norm,
    pub key_heads: usize,
    pub value_heads: usize,
    pub neighbours: usize,
}

impl DeltaNet {
    pub const HEAD_SIZE: usize = plan::DeltaNet::HEAD_SIZE;

    /// The heads of queries, keys and values together.
    pub fn slots(&self) -> usize {
        2 * self.key_heads + self.value_heads
    }
}

impl Placer<'_> {
    pub(super) fn delta_net(&mut self, block: &plan::DeltaNet) -> Result<DeltaNet> {
        let plan::DeltaNet { key_heads, value_heads, neighbours, .. } = *block;
        let sequences = self.options.sequences as usize;
        let state_bytes = value_heads * DeltaNet::HEAD_SIZE.pow(2) * size_of::<f32>();
        let history_bytes = size_of_val(block.convolution.as_slice());
        Ok(DeltaNet {
            norm: self.norm(&block.norm),
            inputs: self.weights([
                &block.query,
                &block.key,
                &block.value,
                &block.gate,
                &block.strength,
                &block.decay,
            ])?,
            output: self.weights([&block.output])?,
            states: self.arena.reserve_cache("states", sequences * state_bytes),
            history: self.arena.reserve_cache("history", sequences * history_bytes),
            sequence_bytes: [state_bytes, history_bytes],
            taps: self.vector("taps", block.convolution.concat()),
            decay_rates: self.vector("decay_rates", padded(block.decay_rates.clone(), 4)),
            head_norm: self.norm(&block.head_norm),
            key_heads,
            value_heads,
            neighbours,
        })
    }
}
