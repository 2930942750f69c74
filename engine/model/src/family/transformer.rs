//! The llama and qwen families: layers of attention, then a gated feed-forward network or a mixture of them.

use anyhow::{Result, ensure};

use super::{Family, Reader, rope};
use crate::plan::{Attention, Experts, FeedForward, MAX_EXPERTS, MAX_HEAD_SIZE, Mlp, Pairing, Plan, Step};

const MAX_LAYERS: usize = 1024;
const MAX_HEADS: usize = 1024;
const MAX_WIDTH: usize = 1 << 16;

pub fn plan(reader: &mut Reader) -> Result<Plan> {
    let width = reader.count("embedding_length", None, MAX_WIDTH)?;
    let vocabulary = reader.rows_of("token_embd")?;
    let embedding = reader.matrix("token_embd", &[width, vocabulary])?;
    let mut steps = Vec::new();
    for layer in 0..reader.count("block_count", None, MAX_LAYERS)? {
        let block = format!("blk.{layer}");
        steps.push(Step::Attention(attention(reader, &block, width)?));
        steps.push(feed_forward(reader, &block, width)?);
    }
    let output_norm = reader.norm("output_norm", width)?;
    let output =
        reader.matrix(if reader.has("output.weight") { "output" } else { "token_embd" }, &[width, vocabulary])?;
    let trained_context = reader.count("context_length", None, u32::MAX as usize)? as u32;
    Ok(Plan { family: reader.family, width, vocabulary, trained_context, embedding, steps, output_norm, output })
}

fn attention(reader: &mut Reader, block: &str, width: usize) -> Result<Attention> {
    let heads = reader.count("attention.head_count", None, MAX_HEADS)?;
    let kv_heads = reader.count("attention.head_count_kv", Some(heads), heads)?;
    ensure!(heads % kv_heads == 0, "the model's {heads} query heads cannot share {kv_heads} key heads evenly");
    let head_size = reader.count("attention.key_length", Some(width / heads), MAX_HEAD_SIZE)?;
    ensure!(head_size % 2 == 0, "the model's heads have the odd size {head_size}");
    let pairing = if reader.family == Family::Llama { Pairing::Adjacent } else { Pairing::Halves };
    let normed = matches!(reader.family, Family::Qwen3 | Family::Qwen3Moe);
    let mut head_norm = |name| normed.then(|| reader.norm(&format!("{block}.{name}"), head_size)).transpose();
    Ok(Attention {
        query_norm: head_norm("attn_q_norm")?,
        key_norm: head_norm("attn_k_norm")?,
        norm: reader.norm(&format!("{block}.attn_norm"), width)?,
        query: reader.affine(&format!("{block}.attn_q"), width, heads * head_size)?,
        key: reader.affine(&format!("{block}.attn_k"), width, kv_heads * head_size)?,
        value: reader.affine(&format!("{block}.attn_v"), width, kv_heads * head_size)?,
        output: reader.affine(&format!("{block}.attn_output"), heads * head_size, width)?,
        rope: rope::read(reader, head_size, pairing)?,
        heads,
        kv_heads,
        head_size,
    })
}

fn feed_forward(reader: &mut Reader, block: &str, width: usize) -> Result<Step> {
    let norm = reader.norm(&format!("{block}.ffn_norm"), width)?;
    if reader.setting::<u32>("expert_count")?.unwrap_or(0) == 0 {
        return Ok(Step::FeedForward(FeedForward { norm, mlp: mlp(reader, block, "", width, &[])? }));
    }
    let experts = reader.count("expert_count", None, MAX_EXPERTS)?;
    Ok(Step::Experts(Experts {
        norm,
        router: reader.matrix(&format!("{block}.ffn_gate_inp"), &[width, experts])?,
        used: reader.count("expert_used_count", None, experts)?,
        mlp: mlp(reader, block, "_exps", width, &[experts])?,
    }))
}

fn mlp(reader: &mut Reader, block: &str, suffix: &str, width: usize, stack: &[usize]) -> Result<Mlp> {
    let [gate, up, down] = ["gate", "up", "down"].map(|part| format!("{block}.ffn_{part}{suffix}"));
    let inner = reader.rows_of(&gate)?;
    Ok(Mlp {
        gate: reader.matrix(&gate, &[&[width, inner], stack].concat())?,
        up: reader.matrix(&up, &[&[width, inner], stack].concat())?,
        down: reader.matrix(&down, &[&[inner, width], stack].concat())?,
    })
}
