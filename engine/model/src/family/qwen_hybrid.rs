//! qwen3next, qwen35 and qwen35moe: gated delta nets, with gated attention in every few layers.
//!
//! qwen35's RoPE has sections for an image's time, row and column. Text has its position in all three, which makes
//! that plain RoPE.

use anyhow::{Result, ensure};

use super::parts::attention::{self, Features, MAX_HEADS};
use super::parts::{self, network, rope, unfuse};
use super::{Family, Reader};
use crate::plan::{Block, DeltaNet, Matrix, Pairing, Plan};

pub fn plan(model: Reader) -> Result<Plan> {
    let interval = model.count("full_attention_interval", Some(4), u32::MAX as usize)?;
    parts::stack(model, |layer| {
        let listed = layer.listed("attention.recurrent_layers")?.map(|flag| flag != 0);
        let mixer = if listed.unwrap_or((layer.index() + 1) % interval != 0) {
            Block::DeltaNet(delta_net(layer)?)
        } else {
            let size = attention::head_size(layer)?;
            let features = Features { normed: true, gated: true, ..Features::default() };
            Block::Attention(attention::read(layer, size, rope::read(layer, size, Pairing::Halves)?, features)?)
        };
        Ok([mixer, network::read(layer, layer.norm("post_attention_norm")?)?])
    })
}

fn delta_net(layer: Reader) -> Result<DeltaNet> {
    const SIZE: usize = DeltaNet::HEAD_SIZE;
    for (key, needed) in [("ssm.state_size", SIZE), ("ssm.conv_kernel", DeltaNet::TAPS)] {
        let found = layer.required::<u32>(key)? as usize;
        ensure!(found == needed, "the model's {}.{key} is {found}, and Kiln runs only {needed}", layer.family);
    }
    let value_heads = layer.count("ssm.time_step_rank", None, MAX_HEADS)?;
    let key_heads = layer.count("ssm.group_count", None, value_heads)?;
    ensure!(value_heads % key_heads == 0, "the model's {value_heads} value heads cannot share {key_heads} key heads");
    let (keys, values, group) = (key_heads * SIZE, value_heads * SIZE, value_heads / key_heads);

    let projection = |name, rows| layer.matrix(name, &[layer.width, rows]);
    // Early files of qwen3next keep the publisher's one matrix, which goes key head by key head.
    let [query, key, value, gate] = if layer.has("ssm_in.weight") {
        unfuse(&projection("ssm_in", 2 * keys + 2 * values)?, [SIZE, SIZE, group * SIZE, group * SIZE])
    } else {
        let [query, key, value] = unfuse(&projection("attn_qkv", 2 * keys + values)?, [keys, keys, values]);
        [query, key, value, projection("attn_gate", values)?]
    };
    let ([strength, decay], neighbours) = if layer.family == Family::Qwen3Next {
        (unfuse(&projection("ssm_ba", 2 * value_heads)?, [group; 2]), group)
    } else {
        ([projection("ssm_beta", value_heads)?, projection("ssm_alpha", value_heads)?], 1)
    };
    let convolution = layer.values("ssm_conv1d.weight", &[DeltaNet::TAPS, 2 * keys + values])?;
    Ok(DeltaNet {
        norm: layer.norm("attn_norm")?,
        query,
        key,
        value,
        gate,
        strength,
        decay: Matrix { bias: Some(layer.values("ssm_dt.bias", &[value_heads])?), ..decay },
        output: layer.matrix("ssm_out", &[values, layer.width])?,
        convolution: convolution.as_chunks().0.to_vec(),
        decay_rates: layer.values("ssm_a", &[value_heads])?,
        head_norm: layer.norm_of("ssm_norm", SIZE)?,
        key_heads,
        value_heads,
        neighbours,
    })
}
