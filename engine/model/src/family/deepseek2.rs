//! deepseek2 as GLM-4.7-Flash uses it: latent attention, and after the first layers experts with a sigmoid router.

use anyhow::{Result, bail, ensure};

use super::Reader;
use super::parts::attention::MAX_HEADS;
use super::parts::{self, network, rope, unfuse};
use super::reader::MAX_WIDTH;
use crate::plan::{Activation, Block, Experts, LatentAttention, MAX_HEAD_SIZE, Pairing, Plan, Scoring};

/// The `expert_gating_func` that early files of GLM-4.7-Flash leave out.
const SIGMOID: u32 = 2;

pub fn plan(model: Reader) -> Result<Plan> {
    refuse_other_uses(model)?;
    let dense_layers = model.setting::<u32>("leading_dense_block_count")?.unwrap_or(0) as usize;
    parts::stack(model, |layer| {
        let norm = layer.norm("ffn_norm")?;
        let network = if layer.index() < dense_layers {
            network::dense(layer, norm, Activation::SILU)?
        } else {
            Block::Experts(with_sigmoid(layer, network::experts(layer, norm, Activation::SILU)?)?)
        };
        Ok([Block::LatentAttention(attention(layer)?), network])
    })
}

/// Other models of this family would load, and answer wrongly.
fn refuse_other_uses(model: Reader) -> Result<()> {
    let number = |key| model.setting::<u32>(key);
    let factor = |key| model.setting::<f32>(key).map(|factor| factor.unwrap_or(0.0));
    let features = [
        (number("attention.key_length_mla")?.is_none(), "a fused attn_kv_b"),
        (number("attention.q_lora_rank")?.unwrap_or(0) == 0, "queries of full rank"),
        (number("expert_group_count")?.unwrap_or(0) > 1, "groups of experts"),
        (number("expert_gating_func")?.unwrap_or(SIGMOID) != SIGMOID, "a router without a sigmoid"),
        (model.setting("expert_weights_norm")? != Some(true), "expert weights that are not normalised"),
        (factor("rope.scaling.factor")? > 1.0, "scaled RoPE"),
        (factor("attention.temperature_scale")? != 0.0, "an attention temperature"),
    ];
    match features.into_iter().find(|&(present, _)| present) {
        Some((_, feature)) => bail!("Kiln runs deepseek2 as GLM-4.7-Flash uses it, and this model has {feature}"),
        None => Ok(()),
    }
}

fn with_sigmoid(layer: Reader, mut experts: Experts) -> Result<Experts> {
    experts.router.scoring = Scoring::Sigmoid { bias: layer.values("exp_probs_b.bias", &[experts.mlp.gate.stack()])? };
    Ok(experts)
}

fn attention(layer: Reader) -> Result<LatentAttention> {
    let heads = layer.count("attention.head_count", None, MAX_HEADS)?;
    let query_rank = layer.count("attention.q_lora_rank", None, MAX_WIDTH)?;
    let rank = layer.count("attention.kv_lora_rank", None, MAX_HEAD_SIZE)?;
    let key_size = layer.count("attention.key_length_mla", None, MAX_HEAD_SIZE)?;
    let value_size = layer.count("attention.value_length_mla", None, MAX_HEAD_SIZE)?;
    let rotary = layer.count("rope.dimension_count", None, LatentAttention::MAX_ROTARY)?;
    ensure!(rotary < key_size, "the model rotates {rotary} values of keys that have {key_size}");

    let queries = layer.matrix("attn_q_b", &[query_rank, heads * key_size])?;
    let [query, rotary_query] = unfuse(&queries, [key_size - rotary, rotary]);
    let [latent, rotary_key] = unfuse(&layer.matrix("attn_kv_a_mqa", &[layer.width, rank + rotary])?, [rank, rotary]);
    Ok(LatentAttention {
        norm: layer.norm("attn_norm")?,
        query_down: layer.matrix("attn_q_a", &[layer.width, query_rank])?,
        latent,
        rotary_key,
        query_norm: layer.norm_of("attn_q_a_norm", query_rank)?,
        latent_norm: layer.norm_of("attn_kv_a_norm", rank)?,
        query,
        rotary_query,
        key_up: layer.matrix("attn_k_b", &[key_size - rotary, rank, heads])?,
        value_up: layer.matrix("attn_v_b", &[rank, value_size, heads])?,
        output: layer.matrix("attn_output", &[heads * value_size, layer.width])?,
        heads,
        rope: rope::read(layer, rotary, Pairing::Adjacent)?,
        scale: (key_size as f32).sqrt().recip(),
    })
}
