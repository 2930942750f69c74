//! llama, qwen2, qwen3 and qwen3moe: attention, then a gated feed-forward network or a mixture of them.

use anyhow::Result;

use super::parts::attention::{self, Features};
use super::parts::{self, network, rope};
use super::{Family, Reader};
use crate::plan::{Block, Pairing, Plan};

pub fn plan(model: Reader) -> Result<Plan> {
    let pairs_halves = model.setting("rope.pairs_halves")?.unwrap_or(model.family != Family::Llama);
    let pairing = if pairs_halves { Pairing::Halves } else { Pairing::Adjacent };
    let features = Features { normed: matches!(model.family, Family::Qwen3 | Family::Qwen3Moe), ..Features::default() };
    parts::stack(model, |layer| {
        let size = attention::head_size(layer)?;
        let attention = attention::read(layer, size, rope::read(layer, size, pairing)?, features)?;
        Ok([Block::Attention(attention), network::read(layer, layer.norm("ffn_norm")?)?])
    })
}
