//! The residual stream of a chunk's tokens.

use anyhow::Result;
use bytemuck::cast_slice_mut;
use kiln_gguf::Gguf;
use kiln_model::plan::{Matrix, Norm};

use crate::kernels::{Floats, LANES, elementwise};
use crate::multiplier::Outputs;
use crate::{Threads, first_of};

/// A row of whole vectors for each token.
#[derive(Default)]
pub struct Residual {
    vectors: Vec<Floats>,
    stride: usize,
    tokens: usize,
}

impl Residual {
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Starts each row as its token's embedding.
    pub fn embed(&mut self, gguf: &Gguf, embedding: &Matrix, tokens: &[u32], threads: &mut Threads) -> Result<()> {
        (self.stride, self.tokens) = (embedding.columns().div_ceil(LANES), tokens.len());
        threads.try_for_each(self.rows().zip(tokens), |(row, token), scratch| {
            scratch.bytes.resize(embedding.tensor.row_bytes(), 0);
            gguf.read_rows(&embedding.tensor, **token as usize, &mut scratch.bytes)?;
            embedding.format().decode(&scratch.bytes, &mut cast_slice_mut(row)[..embedding.columns()]);
            Ok(())
        })
    }

    /// Drops all rows but those of `tokens`, which ascend.
    pub fn keep(&mut self, tokens: &[u32]) {
        for (place, &token) in tokens.iter().enumerate() {
            let start = token as usize * self.stride;
            self.vectors.copy_within(start..start + self.stride, place * self.stride);
        }
        self.tokens = tokens.len();
    }

    pub fn normalized(&self, norm: &Norm, token: usize, row: &mut [Floats]) {
        row.copy_from_slice(&self.vectors[token * self.stride..][..self.stride]);
        elementwise::normalize(&mut cast_slice_mut(row)[..norm.weight.len()], &norm.weight, norm.epsilon);
    }

    /// Adds to each token's row the outputs that `terms` names for it, each with its weight.
    pub fn add<T: IntoIterator<Item = (usize, f32)>>(
        &mut self,
        outputs: &Outputs,
        terms: impl Fn(usize) -> T + Sync,
        threads: &mut Threads,
    ) {
        threads.for_each(self.rows().enumerate(), |(token, row), _| {
            for (input, weight) in terms(*token) {
                elementwise::add_scaled(row, weight, outputs.row(input));
            }
        });
    }

    fn rows(&mut self) -> impl Iterator<Item = &mut [Floats]> {
        first_of(&mut self.vectors, self.tokens * self.stride).chunks_mut(self.stride)
    }
}
