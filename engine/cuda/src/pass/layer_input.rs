//! The inputs that some models give to each layer, beside the residual stream.

use anyhow::{Context, Result};

use super::lane::Output;
use super::matvec::Input;
use super::{Parts, Pass, float_at};
use crate::driver::Address;
use crate::model::{Activation, LayerInput, Norm, Post};
use crate::scratch::Scratch;

#[repr(C)]
struct Arguments {
    projected: Address,
    looked_up: Address,
    output: Address,
    gates: Parts,
    norm: Norm,
    activation: Activation,
    table_scale: f32,
    size: u32,
    projected_stride: u32,
    looked_up_stride: u32,
    output_stride: u32,
}

impl Pass<'_> {
    /// Leaves their two terms in `scratch.layer_inputs`, for each layer to combine its own part.
    pub(super) fn make_layer_inputs(&self) -> Result<()> {
        let Some((inputs, lookup)) = self.model.layer_inputs_in(&self.chunk.steps).zip(self.cuda.lookup.as_ref())
        else {
            return Ok(());
        };
        let [projected, looked_up] = self.scratch.layer_inputs;
        self.look_up(&inputs.table.rows, lookup.tokens.address(), looked_up)?;
        let input = self.stream_input(inputs.identity, Parts::NONE)?;
        self.multiply(&inputs.projection, input, Output::Store(projected)).map(drop)
    }

    pub(super) fn layer_input(&self, block: &LayerInput, pending: Parts, post: Option<Post>) -> Result<Parts> {
        let inputs = self.model.layer_inputs.as_ref().context("the plan has no inputs for its layers")?;
        let (Scratch { layer_inputs, inner, .. }, size) = (self.scratch, block.down.columns);
        let [projected, looked_up] = layer_inputs.map(|rows| float_at(rows, block.part * size));
        let arguments = Arguments {
            projected,
            looked_up,
            output: *inner,
            gates: self.multiply(&block.gate, self.stream_input(inputs.identity, pending)?, Output::Parts)?,
            norm: inputs.norm,
            activation: Activation::GELU,
            table_scale: inputs.table_scale,
            size: size as u32,
            projected_stride: inputs.projection.rows() as u32,
            looked_up_stride: inputs.table.rows.stride() as u32,
            output_stride: block.down.stride() as u32,
        };
        self.run("gate_layer_input", [self.tokens(), 1, 1], arguments)?;
        self.conclude(&block.down, Input::Ready(*inner), None, post)
    }
}
