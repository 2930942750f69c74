//! Attention (see `kernels/cuda/attention/`).

use std::f32::consts::LOG2_E;

use anyhow::Result;
use kiln_abi::Span;

use super::matmul::{self, Tokens};
use super::matvec::{self, Input};
use super::{Lane, Parts, Pass};
use crate::driver::Address;
use crate::model::{Attention, Norm, TILE_ROWS};
use crate::scratch::Scratch;

#[repr(C)]
#[derive(Clone, Copy)]
struct Layer {
    cache: Address,
    places: Address,
    projections: Address,
    frequencies: Address,
    output: Address,
    query_norm: Norm,
    key_norm: Norm,
    heads: u32,
    kv_heads: u32,
    head_size: u32,
    pages: u32,
    keys_at: u32,
    values_at: u32,
    token_stride: u32,
    splits: u32,
    split_stride: u32,
    rotated_pairs: u32,
    pair_gap: u32,
    magnitude: f32,
    query_scale: f32,
    output_stride: u32,
}

#[repr(C)]
struct PrepareArguments {
    layer: Layer,
    queries: Address,
}

#[repr(C)]
struct PromptArguments {
    layer: Layer,
    queries: Address,
    sequence: u32,
    position: u32,
    first_token: u32,
    tokens: u32,
}

#[repr(C)]
struct StepArguments {
    layer: Layer,
    partials: Address,
    arrivals: Address,
    first_token: u32,
    appends: u32,
    unsplit_pages: u32,
    split_pages: u32,
}

impl Pass<'_> {
    pub(super) fn attention(&self, step: &Attention, lane: Lane) -> Result<Lane> {
        let Scratch { normed, sums, attended, .. } = *self.scratch;
        let Lane::Batch(pending) = lane else {
            self.matvec(
                &step.inputs,
                Input::Normed(self.scratch.residual, step.norm),
                matvec::Output::Store(sums),
                None,
            )?;
            self.attend(step, Parts { count: 1, ..Parts::default() })?;
            return self.matvec(&step.output, Input::Ready(attended), matvec::Output::Add, None).map(|()| Lane::Single);
        };
        let tokens = Tokens::Dense(self.tokens());
        self.normalize(step.norm, pending, false)?;
        self.attend(step, self.matmul(&step.inputs, normed, tokens, matmul::Output::Parts)?)?;
        self.matmul(&step.output, attended, tokens, matmul::Output::Parts).map(Lane::Batch)
    }

    /// From the projections to `scratch.attended`.
    fn attend(&self, step: &Attention, projections: Parts) -> Result<()> {
        let (layer, queries) = (self.layer(step, projections), self.scratch.queries);
        let kernel = |name: &str| self.kernels.get(&format!("{name}_{}", step.padded_size));
        let (prepare, prompt, decode) = (kernel("prepare_heads")?, kernel("attend_prompt")?, kernel("attend_step")?);
        let group = step.heads / step.kv_heads;
        let runs = group.div_ceil(decode.shape.rows as usize);
        let appends = runs == 1 && self.chunk.spans.len() == self.tokens();
        if !appends {
            let head_blocks = (step.heads + 2 * step.kv_heads).div_ceil(prepare.shape.rows as usize);
            prepare.launch(self.stream, [self.tokens(), head_blocks, 1], &PrepareArguments { layer, queries })?;
        }

        let mut first_token = 0;
        for spans in self.chunk.spans.chunk_by(|a, b| a.length == 1 && b.length == 1) {
            if let [Span { sequence, position, length: tokens @ 2.., .. }] = *spans {
                let grid = [step.kv_heads, (tokens as usize * group).div_ceil(prompt.shape.rows as usize), 1];
                let arguments = PromptArguments { layer, queries, sequence, position, first_token, tokens };
                prompt.launch(self.stream, grid, &arguments)?;
            } else {
                let Scratch { partials, arrivals, split_blocks, .. } = *self.scratch;
                let splits = (split_blocks / crate::knob("HALF", 2) / (step.kv_heads * runs * spans.len())).max(1);
                let (unsplit_pages, split_pages) = (crate::knob("UNSPLIT", 16) as u32, crate::knob("SPLIT", 8) as u32);
                let arguments = StepArguments {
                    layer,
                    partials,
                    arrivals,
                    first_token,
                    appends: appends.into(),
                    unsplit_pages,
                    split_pages,
                };
                decode.launch(self.stream, [splits, step.kv_heads * runs, spans.len()], &arguments)?;
            }
            first_token += spans.iter().map(|span| span.length).sum::<u32>();
        }
        Ok(())
    }

    fn layer(&self, step: &Attention, projections: Parts) -> Layer {
        let rows_of = |heads: usize| (heads * step.head_size).next_multiple_of(TILE_ROWS) as u32;
        Layer {
            cache: step.cache,
            places: self.scratch.places,
            projections: self.scratch.sums,
            frequencies: step.frequencies,
            output: self.scratch.attended,
            query_norm: step.query_norm,
            key_norm: step.key_norm,
            heads: step.heads as u32,
            kv_heads: step.kv_heads as u32,
            head_size: step.head_size as u32,
            pages: step.pages as u32,
            keys_at: rows_of(step.heads),
            values_at: rows_of(step.heads) + rows_of(step.kv_heads),
            token_stride: projections.token_stride as u32,
            splits: projections.count as u32,
            split_stride: projections.part_stride as u32,
            rotated_pairs: step.rotated_pairs as u32,
            pair_gap: step.pair_gap as u32,
            magnitude: step.magnitude,
            query_scale: LOG2_E / (step.head_size as f32).sqrt(),
            output_stride: step.output.stride() as u32,
        }
    }
}
