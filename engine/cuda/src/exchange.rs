//! The host memory through which a chunk and its results pass.

use anyhow::Result;
use kiln_abi::{Candidate, MAX_TOP};
use kiln_model::{Capacity, Chunk};

use crate::driver::HostMemory;

/// A token's sequence, position and id, padded.
pub type Token = [u32; 4];

/// A chunk's inputs and its best candidates. Kernels reach them directly, so a decode step needs no copy.
pub struct Exchange {
    pub tokens: HostMemory<Token>,
    pub outputs: HostMemory<u32>,
    /// The bits of all rows' logits, and then their tokens.
    pub best: HostMemory<u32>,
}

impl Exchange {
    pub fn new(capacity: Capacity) -> Result<Self> {
        Ok(Self {
            tokens: HostMemory::new(capacity.tokens)?,
            outputs: HostMemory::new(capacity.outputs)?,
            best: HostMemory::new(2 * capacity.outputs * MAX_TOP as usize)?,
        })
    }

    pub fn post(&mut self, chunk: &Chunk) {
        post_tokens(&mut self.tokens, chunk, chunk.tokens.iter().copied());
        self.outputs.get_mut()[..chunk.outputs.len()].copy_from_slice(&chunk.outputs);
    }

    /// The best `top` of each of `rows` rows.
    pub fn candidates(&self, rows: usize, top: usize) -> impl Iterator<Item = impl Iterator<Item = Candidate>> {
        let (logits, tokens) = self.best.get().split_at(rows * top);
        logits.chunks(top).zip(tokens.chunks(top)).map(|(logits, tokens)| {
            logits.iter().zip(tokens).map(|(&bits, &token)| Candidate { token, logit: f32::from_bits(bits) })
        })
    }
}

pub fn post_tokens(tokens: &mut HostMemory<Token>, chunk: &Chunk, ids: impl Iterator<Item = u32>) {
    for (token, ((sequence, position), id)) in tokens.get_mut().iter_mut().zip(chunk.places().zip(ids)) {
        *token = [sequence, position, id, 0];
    }
}
