//! Adds to the residual stream, and makes activations of it (see `kernels/cuda/stream.cu`).

use anyhow::Result;

use super::matvec::Input;
use super::{Pass, float_at};
use crate::driver::Address;
use crate::model::{Norm, Post, TILE_COLUMNS};

/// Sums that together make a matrix's result, as the kernels take them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Parts {
    pub start: Address,
    shares: Address,
    pub count: u32,
    pub part_stride: u32,
    pub token_stride: u32,
}

impl Parts {
    pub const NONE: Self = Self::new(0, 0, 0, 0);

    pub const fn new(start: Address, count: usize, part_stride: usize, token_stride: usize) -> Self {
        Self {
            start,
            shares: 0,
            count: count as u32,
            part_stride: part_stride as u32,
            token_stride: token_stride as u32,
        }
    }

    /// With each token's weight for each part.
    pub fn weighed(self, shares: Address) -> Self {
        Self { shares, ..self }
    }

    /// Without the first tokens.
    pub fn skip_tokens(self, token: usize) -> Self {
        let shares = if self.shares == 0 { 0 } else { float_at(self.shares, token * self.count as usize) };
        Self { start: float_at(self.start, token * self.token_stride as usize), shares, ..self }
    }

    /// Without the first rows of the matrix.
    pub fn skip(self, rows: usize) -> Self {
        Self { start: float_at(self.start, rows), ..self }
    }
}

/// A row of floats for each token.
#[derive(Clone, Copy, Default)]
pub struct Floats {
    pub start: Address,
    pub width: usize,
    pub stride: usize,
}

/// A shared network's result, which joins the experts'.
#[derive(Default)]
pub struct Side {
    pub rows: Floats,
    /// Their sigmoids weigh the rows, unless they start at 0.
    pub gates: Floats,
    /// For the experts' sum, and for the rows.
    pub norms: [Norm; 2],
}

#[repr(C)]
struct NormalizeArguments {
    residual: Address,
    output: Address,
    tokens: Address,
    parts: Parts,
    norm: Norm,
    width: u32,
    stride: u32,
    output_stride: u32,
}

#[repr(C)]
struct SettleArguments {
    residual: Address,
    side: Address,
    gates: Address,
    main: Parts,
    norms: [Norm; 2],
    norm: Norm,
    scale: f32,
    width: u32,
    stride: u32,
    side_stride: u32,
    gate_stride: u32,
}

impl Pass<'_> {
    pub(super) fn residual(&self) -> Floats {
        Floats { start: self.scratch.residual, width: self.model.width(), stride: self.model.output.stride() }
    }

    /// Adds `pending` to `floats`, and normalises them into `scratch.normed`.
    pub(super) fn normalize(&self, floats: Floats, norm: Norm, pending: Parts) -> Result<Input> {
        self.normalize_rows(floats, norm, pending, self.tokens(), 0)
    }

    /// Likewise for the residual stream of the tokens that want logits.
    pub(super) fn normalize_wanted(&self, norm: Norm, pending: Parts) -> Result<Input> {
        self.normalize_rows(self.residual(), norm, pending, self.chunk.outputs.len(), self.exchange.outputs.address())
    }

    fn normalize_rows(&self, floats: Floats, norm: Norm, parts: Parts, rows: usize, tokens: Address) -> Result<Input> {
        let arguments = NormalizeArguments {
            residual: floats.start,
            output: self.scratch.normed,
            tokens,
            parts,
            norm,
            width: floats.width as u32,
            stride: floats.stride as u32,
            output_stride: floats.width.next_multiple_of(TILE_COLUMNS) as u32,
        };
        self.run("normalize", [rows, 1, 1], arguments)?;
        Ok(Input::Ready(self.scratch.normed))
    }

    /// Adds a result to the residual stream at once, where that takes more than a sum. Nothing is left pending.
    pub(super) fn settle(&self, main: Parts, side: Option<Side>, post: Option<Post>) -> Result<Parts> {
        let (stream, Side { rows, gates, norms }) = (self.residual(), side.unwrap_or_default());
        let Post { norm, scale } = post.unwrap_or(Post { norm: Norm::default(), scale: 1.0 });
        let arguments = SettleArguments {
            residual: stream.start,
            side: rows.start,
            gates: gates.start,
            main,
            norms,
            norm,
            scale,
            width: stream.width as u32,
            stride: stream.stride as u32,
            side_stride: rows.stride as u32,
            gate_stride: gates.stride as u32,
        };
        self.run("settle", [self.tokens(), 1, 1], arguments)?;
        Ok(Parts::NONE)
    }
}
