//! Launches the kernels for one chunk.
//!
//! One token goes through matvecs, which normalise their own input and add to the residual stream themselves. More go
//! through matmuls, whose sums stay pending until the next norm adds them.

mod attention;
mod matmul;
mod matvec;
mod mlp;

use anyhow::Result;
use kiln_model::Chunk;

use crate::driver::{Address, Device, Stream};
use crate::kernels::Kernels;
use crate::model::{Model, Norm, Step, Weights};
use crate::scratch::{Exchange, Scratch};
use mlp::Routing;

pub struct Pass<'a> {
    pub device: &'a Device,
    pub stream: &'a Stream,
    pub kernels: &'a Kernels,
    pub model: &'a Model,
    pub scratch: &'a Scratch,
    pub exchange: &'a Exchange,
    pub chunk: &'a Chunk,
    /// Whether a matvec may run beside the kernel before it, as neither touches what the other writes.
    pub beside: bool,
}

/// How the chunk's tokens go through matrices.
#[derive(Clone, Copy)]
enum Lane {
    Single,
    /// With what the previous step left to add.
    Batch(Parts),
}

/// Sums in `scratch.sums` that together make a matrix's result.
#[derive(Clone, Copy, Default)]
struct Parts {
    count: usize,
    part_stride: usize,
    token_stride: usize,
    /// Each token's weight for each part, if they are experts.
    shares: Address,
}

#[repr(C)]
struct EmbedArguments {
    tiles: Address,
    tokens: Address,
    places: Address,
    residual: Address,
}

#[repr(C)]
struct NormalizeArguments {
    residual: Address,
    output: Address,
    tokens: Address,
    parts: Address,
    shares: Address,
    norm: Norm,
    width: u32,
    stride: u32,
    part_count: u32,
    part_stride: u32,
    token_stride: u32,
}

#[repr(C)]
struct TopArguments {
    logits: Address,
    candidates: Address,
    vocabulary: u32,
    stride: u32,
    count: u32,
}

impl Pass<'_> {
    /// Leaves the wanted rows' logits in `scratch.sums`, and if `top` is not 0 their best in the exchange.
    pub fn launch(&self, top: usize) -> Result<()> {
        self.embed()?;
        let mut lane =
            if self.tokens() == 1 && self.matvecs_fit()? { Lane::Single } else { Lane::Batch(Parts::default()) };
        for step in &self.model.steps {
            lane = match step {
                Step::Attention(step) => self.attention(step, lane)?,
                Step::Mlp(step) => self.mlp(step, lane)?,
            };
        }
        if !self.chunk.outputs.is_empty() {
            self.logits(lane)?;
            if top > 0 {
                self.top(top)?;
            }
        }
        Ok(())
    }

    fn tokens(&self) -> usize {
        self.chunk.tokens.len()
    }

    fn embed(&self) -> Result<()> {
        let Weights { segments, .. } = &self.model.embedding;
        let arguments = EmbedArguments {
            tiles: segments[0].tiles,
            tokens: self.exchange.tokens.address(),
            places: self.scratch.places,
            residual: self.scratch.residual,
        };
        let grid = [self.tokens(), self.model.embedding.column_tiles(), 1];
        self.kernels.get(&format!("embed_{}", segments[0].format))?.launch(self.stream, grid, &arguments)
    }

    /// Adds `pending` to the residual stream and normalises it into `scratch.normed`: for all tokens, or for the
    /// wanted ones.
    fn normalize(&self, norm: Norm, pending: Parts, only_wanted: bool) -> Result<()> {
        let arguments = NormalizeArguments {
            residual: self.scratch.residual,
            output: self.scratch.normed,
            tokens: if only_wanted { self.exchange.outputs.address() } else { 0 },
            parts: self.scratch.sums,
            shares: pending.shares,
            norm,
            width: self.model.output.columns as u32,
            stride: self.model.output.stride() as u32,
            part_count: pending.count as u32,
            part_stride: pending.part_stride as u32,
            token_stride: pending.token_stride as u32,
        };
        let rows = if only_wanted { self.chunk.outputs.len() } else { self.tokens() };
        self.kernels.get("normalize")?.launch(self.stream, [rows, 1, 1], &arguments)
    }

    fn logits(&self, lane: Lane) -> Result<()> {
        let (Model { output, output_norm, .. }, Scratch { normed, sums, .. }) = (self.model, self.scratch);
        let Lane::Batch(pending) = lane else {
            return self.matvec(
                output,
                matvec::Input::Normed(self.scratch.residual, *output_norm),
                matvec::Output::Store(*sums),
                None,
            );
        };
        self.normalize(*output_norm, pending, true)?;
        match self.chunk.outputs.len() {
            1 if self.matvecs_fit()? => {
                self.matvec(output, matvec::Input::Ready(*normed), matvec::Output::Store(*sums), None)
            }
            rows => self.matmul(output, *normed, matmul::Tokens::Dense(rows), matmul::Output::Store(*sums)).map(drop),
        }
    }

    fn top(&self, count: usize) -> Result<()> {
        let arguments = TopArguments {
            logits: self.scratch.sums,
            candidates: self.exchange.best.address(),
            vocabulary: self.model.vocabulary as u32,
            stride: self.model.output.rows() as u32,
            count: count as u32,
        };
        self.kernels.get("top")?.launch(self.stream, [self.exchange.stretches, self.chunk.outputs.len(), 1], &arguments)
    }
}
