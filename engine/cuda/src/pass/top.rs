//! The best candidates of each row of logits (see `kernels/cuda/top.cu`).

use anyhow::Result;

use super::{Pass, float_at};
use crate::driver::Address;

#[repr(C)]
#[derive(Clone, Copy)]
struct Candidates {
    logits: Address,
    tokens: Address,
    stride: u32,
}

#[repr(C)]
struct Arguments {
    from: Candidates,
    to: Candidates,
    length: u32,
    count: u32,
}

impl Pass<'_> {
    /// Leaves the best `count` of each row of `scratch.sums` in the exchange.
    pub(super) fn top(&self, count: usize) -> Result<()> {
        let (stretch, rows) = (self.kernels.get("top")?.shape.rows as usize, self.chunk.outputs.len());
        let mut from = Candidates { logits: self.scratch.sums, tokens: 0, stride: self.model.output.rows() as u32 };
        let (mut length, mut free) = (self.model.vocabulary, self.scratch.contenders);
        loop {
            let stretches = length.div_ceil(stretch);
            let (start, stride) = (if stretches == 1 { self.exchange.best.address() } else { free }, stretches * count);
            let to = Candidates { logits: start, tokens: float_at(start, rows * stride), stride: stride as u32 };
            self.run("top", [stretches, rows, 1], Arguments { from, to, length: length as u32, count: count as u32 })?;
            if stretches == 1 {
                return Ok(());
            }
            length = (stretches - 1) * count + count.min(length - (stretches - 1) * stretch);
            (from, free) = (to, float_at(free, 2 * rows * stride));
        }
    }
}
