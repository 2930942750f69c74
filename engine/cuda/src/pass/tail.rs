//! Once the last step that remembers a token has done so, a token that wants no output has no more effect. So the
//! rest of the model runs for the tail of a prompt alone: in a model that shares caches, that is many layers.

use anyhow::Result;
use kiln_abi::Span;
use kiln_model::Chunk;

use super::lane::Lane;
use super::{Parts, Pass, float_at};
use crate::driver::Address;
use crate::model::Step;
use crate::scratch::{PLACE_BYTES, Scratch};

impl Pass<'_> {
    /// Runs steps that remember nothing, and then predicts.
    pub(super) fn finish(&self, steps: &[Step], pending: Parts, top: usize) -> Result<()> {
        let Some(span) = self.tail() else { return self.predict(self.steps(steps, pending)?, top) };
        let first = self.tokens() - span.length as usize;
        let (tokens, outputs) = (self.chunk.tokens[first..].into(), (0..span.length).collect());
        let chunk = Chunk { tokens, spans: vec![span], outputs, ..Chunk::default() };
        let scratch = self.scratch_from(first);
        let tail = Pass { chunk: &chunk, scratch: &scratch, lane: self.lane_for(chunk.tokens.len())?, ..*self };
        let mut pending = pending.skip_tokens(first);
        if tail.lane == Lane::Single {
            tail.complete_stream(std::mem::replace(&mut pending, Parts::NONE))?;
        }
        tail.predict(tail.steps(steps, pending)?, top)
    }

    /// The tokens that want output, if they are some of the last span's. A graph may not depend on which they are.
    fn tail(&self) -> Option<Span> {
        let Span { sequence, position, length, outputs } = *self.chunk.spans.last()?;
        let is_tail = outputs as usize == self.chunk.outputs.len() && outputs < length;
        is_tail.then_some(Span { sequence, position: position + length - outputs, length: outputs, outputs })
    }

    /// With the buffers that last from step to step starting at a later token.
    fn scratch_from(&self, token: usize) -> Scratch {
        let Scratch { places, residual, layer_inputs: [projected, looked_up], .. } = *self.scratch;
        let inputs = self.model.layer_inputs.as_ref();
        let strides = inputs.map_or([0; 2], |inputs| [inputs.projection.rows(), inputs.table.rows.stride()]);
        Scratch {
            places: places + (token * PLACE_BYTES) as Address,
            residual: float_at(residual, token * self.residual().stride),
            layer_inputs: [float_at(projected, token * strides[0]), float_at(looked_up, token * strides[1])],
            ..*self.scratch
        }
    }
}
