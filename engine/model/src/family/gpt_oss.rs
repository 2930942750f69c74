//! gpt-oss: attention with sinks and a window on every other layer, then experts with biases and a clamped SwiGLU.

use anyhow::Result;

use super::Reader;
use super::parts::attention::{self, Features};
use super::parts::{self, network, rope};
use crate::plan::{Activation, Attention, Block, Pairing, Plan};

pub fn plan(model: Reader) -> Result<Plan> {
    parts::stack(model, |layer| {
        let size = attention::head_size(layer)?;
        let plain = attention::read(layer, size, rope::read(layer, size, Pairing::Halves)?, Features::default())?;
        let sinks = Some(layer.values("attn_sinks.weight", &[plain.heads])?);
        Ok([
            Block::Attention(Attention { window: attention::window(layer, 2)?, sinks, ..plain }),
            Block::Experts(network::experts(layer, layer.norm("post_attention_norm")?, Activation::CLAMPED_SILU)?),
        ])
    })
}
