//! The residual stream of a chunk's tokens.

use anyhow::Result;
use bytemuck::{Zeroable, cast_slice_mut};
use kiln_gguf::Gguf;
use kiln_model::plan::{Matrix, Norm, Post};

use crate::kernels::{Floats, LANES, elementwise};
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

    /// Starts each row as its token's row of `table`, times `scale`.
    pub fn embed(
        &mut self,
        gguf: &Gguf,
        table: &Matrix,
        scale: f32,
        tokens: &[u32],
        threads: &mut Threads,
    ) -> Result<()> {
        (self.stride, self.tokens) = (table.columns().div_ceil(LANES), tokens.len());
        threads.try_for_each(self.rows().zip(tokens), |(row, token), scratch| {
            scratch.bytes.resize(table.tensor.row_bytes(), 0);
            gguf.read_rows(&table.tensor, **token as usize, &mut scratch.bytes)?;
            table.format().decode(&scratch.bytes, &mut cast_slice_mut(row)[..table.columns()]);
            row.iter_mut().for_each(|vector| *vector = *vector * Floats::splat(scale));
            Ok(())
        })
    }

    /// Starts each row as `width` values of `stream`.
    pub fn fill(&mut self, stream: &[f32], width: usize) {
        (self.stride, self.tokens) = (width.div_ceil(LANES), stream.len() / width);
        for (row, values) in self.rows().zip(stream.chunks(width)) {
            cast_slice_mut(row)[..width].copy_from_slice(values);
        }
    }

    /// Drops all rows but those of `tokens`, which ascend.
    pub fn keep(&mut self, tokens: &[u32]) {
        for (place, &token) in tokens.iter().enumerate() {
            let start = token as usize * self.stride;
            self.vectors.copy_within(start..start + self.stride, place * self.stride);
        }
        self.tokens = tokens.len();
    }

    pub fn row(&self, token: usize) -> &[Floats] {
        &self.vectors[token * self.stride..][..self.stride]
    }

    pub fn normalized(&self, norm: &Norm, token: usize, row: &mut [Floats]) {
        row.copy_from_slice(self.row(token));
        normalize(norm, row);
    }

    /// Ends a step. `result` writes a token's result over a row of zeros.
    pub fn add(&mut self, post: Option<&Post>, threads: &mut Threads, result: impl Fn(usize, &mut [Floats]) + Sync) {
        threads.for_each(self.rows().enumerate(), |(token, row), scratch| {
            let change = first_of(&mut scratch.vectors, row.len());
            change.fill(Floats::zeroed());
            result(*token, change);
            if let Some(post) = post {
                normalize(&post.norm, change);
            }
            let scale = Floats::splat(post.map_or(1.0, |post| post.scale));
            row.iter_mut().zip(change).for_each(|(vector, change)| *vector = (*vector + *change) * scale);
        });
    }

    fn rows(&mut self) -> impl Iterator<Item = &mut [Floats]> {
        first_of(&mut self.vectors, self.tokens * self.stride).chunks_mut(self.stride)
    }
}

/// Normalises the start of a row of whole vectors.
pub fn normalize(norm: &Norm, row: &mut [Floats]) {
    elementwise::normalize(&mut cast_slice_mut(row)[..norm.weight.len()], &norm.weight, norm.epsilon);
}
