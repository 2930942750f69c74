//! From projections, through the cache, to what the heads have mixed (see `kernels/cuda/attention/`).

use std::f32::consts::LOG2_E;

use anyhow::Result;
use kiln_abi::Span;

use super::{Parts, Pass, Run};
use crate::driver::Address;
use crate::model::{Cache, Norm, Rope};
use crate::scratch::Scratch;

const PREPARING_BLOCKS_PER_SM: usize = 8;

/// Heads of one kind, one after another in each token's row of projections. The default is none.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Heads {
    start: Address,
    norm: Norm,
    size: u32,
    head_stride: u32,
    token_stride: u32,
}

impl Heads {
    pub fn new(rows: Parts, size: usize, norm: Norm) -> Self {
        Self { start: rows.start, norm, size: size as u32, head_stride: size as u32, token_stride: rows.token_stride }
    }

    pub fn apart(self, head_stride: usize) -> Self {
        Self { head_stride: head_stride as u32, ..self }
    }
}

/// Where a block's heads come from. Without keys, the cache is already filled.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Sources {
    pub queries: Heads,
    pub keys: Heads,
    pub values: Heads,
    pub query_tails: Heads,
    pub key_tails: Heads,
}

/// What a block asks of the kernels. The result goes to `scratch.attended`.
pub struct Mixing {
    pub sources: Sources,
    /// How all sources are split.
    pub parts: Parts,
    pub cache: Cache,
    pub heads: usize,
    pub rope: Rope,
    pub scale: f32,
    pub sinks: Address,
    pub output_head_stride: usize,
    pub output_stride: usize,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Layer {
    cache: Address,
    places: Address,
    frequencies: Address,
    sinks: Address,
    output: Address,
    sources: Sources,
    heads: u32,
    kv_heads: u32,
    pages: u32,
    window: u32,
    splits: u32,
    split_stride: u32,
    rotated_pairs: u32,
    pair_gap: u32,
    magnitude: f32,
    query_scale: f32,
    output_head_stride: u32,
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
}

impl Pass<'_> {
    pub(super) fn attend(&self, mixing: &Mixing) -> Result<()> {
        let Scratch { queries, partials, arrivals, .. } = *self.scratch;
        let (layer, Cache { kv_heads, padded_size, .. }) = (self.layer(mixing), mixing.cache);
        let kernel = |name: &str| self.kernels.get(&format!("{name}_{padded_size}"));
        let (prepare, prompt, decode) = (kernel("prepare_heads")?, kernel("attend_prompt")?, kernel("attend_step")?);
        let group = mixing.heads / kv_heads;
        let step_blocks = kv_heads * decode.blocks_for(group);

        let (decoding, has_keys) = (self.chunk.spans.len() == self.tokens(), mixing.sources.keys.start != 0);
        let appends = decoding && has_keys && step_blocks == kv_heads;
        if !decoding || (has_keys && !appends) {
            // A warp that takes several heads works out their rotation once.
            let enough = (PREPARING_BLOCKS_PER_SM * self.device.multiprocessors).div_ceil(self.tokens());
            let grid = [self.tokens(), prepare.blocks_for(mixing.heads + 2 * kv_heads).min(enough), 1];
            prepare.launch(self.stream()?, grid, &PrepareArguments { layer, queries })?;
        }

        for (run, first_token) in self.runs() {
            match run {
                Run::Prompt(Span { sequence, position, length: tokens, .. }) => {
                    let arguments = PromptArguments { layer, queries, sequence, position, first_token, tokens };
                    let blocks = kv_heads * prompt.blocks_for(tokens as usize * group);
                    prompt.launch(self.stream()?, [blocks, 1, 1], &arguments)?;
                }
                Run::Steps(count) => {
                    // Splits wait for each other, so there is at most one for each SM.
                    let splits = (self.device.multiprocessors / (step_blocks * count)).max(1);
                    let arguments = StepArguments { layer, partials, arrivals, first_token, appends: appends.into() };
                    let (name, grid) = (format!("attend_step_{padded_size}"), [splits, step_blocks, count]);
                    if splits > 1 && self.chain_for(&name).is_none() {
                        decode.launch_together(self.stream()?, self.device, grid, 0, &arguments)?;
                    } else {
                        self.run(&name, grid, arguments)?;
                    }
                }
            }
        }
        Ok(())
    }

    fn layer(&self, mixing: &Mixing) -> Layer {
        let Mixing { sources, parts, cache, rope, sinks, .. } = *mixing;
        Layer {
            cache: cache.start,
            places: self.scratch.places,
            frequencies: rope.frequencies,
            sinks,
            output: self.scratch.attended,
            sources,
            heads: mixing.heads as u32,
            kv_heads: cache.kv_heads as u32,
            pages: cache.pages as u32,
            window: cache.window as u32,
            splits: parts.count,
            split_stride: parts.part_stride,
            rotated_pairs: rope.rotated_pairs as u32,
            pair_gap: rope.pair_gap as u32,
            magnitude: rope.magnitude,
            query_scale: LOG2_E * mixing.scale,
            output_head_stride: mixing.output_head_stride as u32,
            output_stride: mixing.output_stride as u32,
        }
    }
}
