//! The host memory through which a chunk and its results pass.

use anyhow::Result;
use kiln_abi::{Candidate, MAX_TOP};
use kiln_model::{Capacity, Chunk};

use crate::driver::HostMemory;
use crate::kernels::Kernels;
use crate::model::Model;

/// A token's sequence, position and id, padded.
pub type Token = [u32; 4];

/// A chunk's inputs and its best candidates. Kernels reach them directly, so a decode step needs no copy.
pub struct Exchange {
    pub tokens: HostMemory<Token>,
    pub outputs: HostMemory<u32>,
    /// By row, then by stretch of the vocabulary: a token and the bits of its logit.
    pub best: HostMemory<[u32; 2]>,
    pub stretches: usize,
    stretch: usize,
    vocabulary: usize,
}

impl Exchange {
    pub fn new(model: &Model, capacity: Capacity, kernels: &Kernels) -> Result<Self> {
        let stretch = kernels.get("top")?.shape.rows as usize;
        let stretches = model.vocabulary.div_ceil(stretch);
        Ok(Self {
            tokens: HostMemory::new(capacity.tokens)?,
            outputs: HostMemory::new(capacity.outputs)?,
            best: HostMemory::new(capacity.outputs * stretches * MAX_TOP as usize)?,
            vocabulary: model.vocabulary,
            stretches,
            stretch,
        })
    }

    pub fn post(&mut self, chunk: &Chunk) {
        post_tokens(&mut self.tokens, chunk, chunk.tokens.iter().copied());
        self.outputs.get_mut()[..chunk.outputs.len()].copy_from_slice(&chunk.outputs);
    }

    /// The best `top` of each stretch of a row. The last stretch may have fewer.
    pub fn candidates(&self, row: usize, top: usize) -> impl Iterator<Item = Candidate> {
        let whole = self.stretches - 1;
        let count = whole * top + top.min(self.vocabulary - whole * self.stretch);
        let entries = &self.best.get()[row * self.stretches * top..][..count];
        entries.iter().map(|&[token, bits]| Candidate { token, logit: f32::from_bits(bits) })
    }
}

pub fn post_tokens(tokens: &mut HostMemory<Token>, chunk: &Chunk, ids: impl Iterator<Item = u32>) {
    for (token, ((sequence, position), id)) in tokens.get_mut().iter_mut().zip(chunk.places().zip(ids)) {
        *token = [sequence, position, id, 0];
    }
}
