//! The two sides of a cut in the model, across which the residual stream goes through the host.

use anyhow::Result;
use kiln_model::Rows;

use super::{Parts, Pass};

impl Pass<'_> {
    /// Takes the place of the embedding. It copies from the host, and so is no part of a graph.
    pub fn take_stream(&self) -> Result<()> {
        if self.model.layer_inputs_in(&self.chunk.steps).is_some() {
            self.embed()?;
        }
        let (residual, stream) = (self.residual(), self.stream()?);
        let mut rows = vec![0.0; self.tokens() * residual.stride];
        for (row, values) in rows.chunks_mut(residual.stride).zip(self.chunk.stream.chunks(residual.width)) {
            row[..residual.width].copy_from_slice(values);
        }
        let places: Vec<[u32; 2]> = self.chunk.places().map(Into::into).collect();
        stream.upload(residual.start, bytemuck::cast_slice(&rows))?;
        Ok(stream.upload(self.scratch.places, bytemuck::cast_slice(&places))?)
    }

    /// Leaves nothing pending in the residual stream. The activations that this makes go unused.
    pub(super) fn complete_stream(&self, pending: Parts) -> Result<()> {
        if pending.count > 0 {
            self.normalize(self.residual(), self.model.output_norm, pending)?;
        }
        Ok(())
    }

    /// Waits for the launches, and appends each token's residual stream.
    pub fn give_stream(&self, rows: &mut Rows) -> Result<()> {
        let residual = self.residual();
        let mut values = vec![0.0; self.tokens() * residual.stride];
        self.stream()?.download(residual.start, bytemuck::cast_slice_mut(&mut values))?;
        values.chunks(residual.stride).for_each(|row| rows.push_stream(&row[..residual.width]));
        Ok(())
    }
}
