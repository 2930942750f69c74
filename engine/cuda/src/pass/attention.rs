//! Attention blocks: the matrices around the mixing of `heads.rs`.

use anyhow::Result;

use super::heads::{Heads, Mixing, Sources};
use super::lane::Output;
use super::matvec::Input;
use super::stream::Floats;
use super::{Parts, Pass};
use crate::driver::Address;
use crate::model::{Attention, LatentAttention, Norm, Post, Weights};
use crate::scratch::Scratch;

#[repr(C)]
struct GateArguments {
    mixed: Address,
    gates: Parts,
    columns: u32,
    stride: u32,
}

impl Pass<'_> {
    pub(super) fn attention(&self, block: &Attention, pending: Parts, post: Option<Post>) -> Result<Parts> {
        let Attention { cache, heads, head_size, rope, scale, sinks, ref output, .. } = *block;
        let parts = self.multiply(&block.inputs, self.stream_input(block.norm, pending)?, Output::Parts)?;
        let mut sources = Sources { queries: Heads::new(parts, head_size, block.query_norm), ..Sources::default() };
        if let Some(own) = &block.own_keys {
            sources.keys = Heads::new(parts.skip(own.keys_at), head_size, own.key_norm);
            sources.values = Heads::new(parts.skip(own.values_at), head_size, own.value_norm);
        }
        let (output_head_stride, output_stride) = (head_size, output.stride());
        self.attend(&Mixing { sources, parts, cache, heads, rope, scale, sinks, output_head_stride, output_stride })?;

        let mixed = self.scratch.attended;
        if let Some(gates_at) = block.gates_at {
            let (columns, stride) = (output.columns as u32, output.stride() as u32);
            let arguments = GateArguments { mixed, gates: parts.skip(gates_at), columns, stride };
            let runs = self.kernels.get("gate_heads")?.blocks_for(output.columns);
            self.run("gate_heads", [self.tokens(), runs, 1], arguments)?;
        }
        self.conclude(output, Input::Ready(mixed), None, post)
    }

    pub(super) fn latent_attention(
        &self,
        block: &LatentAttention,
        pending: Parts,
        post: Option<Post>,
    ) -> Result<Parts> {
        let LatentAttention { cache, tail_size, rope, scale, ref key_up, ref value_up, ref output, .. } = *block;
        let Scratch { sums, attended, spare, .. } = *self.scratch;
        let (heads, latent_size, no_norm) = (block.heads(), value_up.columns, Norm::default());
        let store = |weights: &Weights, input, to| {
            self.multiply(weights, input, Output::Store(to))
                .map(|_| Parts::new(to, 1, 0, weights.heads * weights.rows()))
        };
        let input = |rows: Parts, width, norm| {
            self.input(Floats { start: rows.start, width, stride: rows.token_stride as usize }, norm, Parts::NONE)
        };

        let narrow = store(&block.inputs, self.stream_input(block.norm, pending)?, spare[0])?;
        let queries = store(&block.queries, input(narrow, block.queries.columns, block.query_norm)?, sums)?;
        let absorbed = store(key_up, input(queries, heads * key_up.stride(), block.identities[0])?, spare[1])?;
        let sources = Sources {
            queries: Heads::new(absorbed, latent_size, no_norm).apart(key_up.rows()),
            query_tails: Heads::new(queries.skip(block.queries.starts[heads]), tail_size, no_norm),
            keys: Heads::new(narrow.skip(block.inputs.starts[1]), latent_size, block.latent_norm),
            key_tails: Heads::new(narrow.skip(block.inputs.starts[2]), tail_size, no_norm),
            values: Heads::default(),
        };
        let (parts, output_head_stride, output_stride) = (narrow, value_up.stride(), heads * value_up.stride());
        self.attend(&Mixing {
            sources,
            parts,
            cache,
            heads,
            rope,
            scale,
            sinks: 0,
            output_head_stride,
            output_stride,
        })?;
        let values = store(value_up, Input::Ready(attended), spare[1])?;
        self.conclude(output, input(values, output.columns, block.identities[1])?, None, post)
    }
}
