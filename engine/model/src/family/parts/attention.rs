//! Attention with grouped queries.

use anyhow::{Result, ensure};

use super::{Reader, unfuse};
use crate::plan::{Attention, Keys, MAX_HEAD_SIZE, OwnKeys, Rope};

pub const MAX_HEADS: usize = 1024;

/// What a family's attention has beyond the plain kind.
#[derive(Clone, Copy, Default)]
pub struct Features {
    /// Norms on the heads of queries and keys.
    pub normed: bool,
    /// Each query head is followed by its gate.
    pub gated: bool,
    /// The key matrix stands in for a missing value matrix.
    pub values_from_keys: bool,
    /// The step whose cache it reads, having none of its own.
    pub keys_of: Option<usize>,
}

pub fn head_size(layer: Reader) -> Result<usize> {
    let heads = layer.count("attention.head_count", None, MAX_HEADS)?;
    layer.count("attention.key_length", Some(layer.width / heads), MAX_HEAD_SIZE)
}

pub fn read(layer: Reader, head_size: usize, rope: Rope, features: Features) -> Result<Attention> {
    let heads = layer.count("attention.head_count", None, MAX_HEADS)?;
    let kv_heads = layer.count("attention.head_count_kv", Some(heads), heads)?;
    ensure!(heads % kv_heads == 0, "the model's {heads} query heads cannot share {kv_heads} key heads evenly");
    ensure!(head_size.is_multiple_of(2), "the model's heads have the odd size {head_size}");

    let (query_rows, key_rows) = (heads * head_size * if features.gated { 2 } else { 1 }, kv_heads * head_size);
    let projection = |name, rows| layer.affine(name, &[layer.width, rows]);
    let head_norm = |name| features.normed.then(|| layer.norm_of(name, head_size)).transpose();
    let own = |key, value| {
        head_norm("attn_k_norm").map(|key_norm| Keys::Own(OwnKeys { key, value, key_norm, value_norm: None }))
    };
    let (query, keys) = if layer.has("attn_qkv.weight") {
        let fused = projection("attn_qkv", query_rows + 2 * key_rows)?;
        let [query, key, value] = unfuse(&fused, [query_rows, key_rows, key_rows]);
        (query, features.keys_of.map_or_else(|| own(key, value), |step| Ok(Keys::Of(step)))?)
    } else if let Some(step) = features.keys_of {
        (projection("attn_q", query_rows)?, Keys::Of(step))
    } else {
        let value = if features.values_from_keys && !layer.has("attn_v.weight") { "attn_k" } else { "attn_v" };
        (projection("attn_q", query_rows)?, own(projection("attn_k", key_rows)?, projection(value, key_rows)?)?)
    };
    let (query, gate) = if features.gated {
        let [query, gate] = unfuse(&query, [head_size; 2]);
        (query, Some(gate))
    } else {
        (query, None)
    };
    Ok(Attention {
        norm: layer.norm("attn_norm")?,
        query,
        keys,
        gate,
        output: layer.affine("attn_output", &[heads * head_size, layer.width])?,
        heads,
        kv_heads,
        head_size,
        query_norm: head_norm("attn_q_norm")?,
        rope,
        scale: (head_size as f32).sqrt().recip(),
        window: None,
        sinks: None,
    })
}

/// The layer's window, if it has one. Unless the file says otherwise, the last layer of every `period` has none.
pub fn window(layer: Reader, period: usize) -> Result<Option<usize>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let windowed = match layer.listed(PATTERN)? {
        Some(flag) => flag != 0,
        None => !(layer.index() + 1).is_multiple_of(layer.setting::<u32>(PATTERN)?.map_or(period, |own| own as usize)),
    };
    Ok(layer.optional_count("attention.sliding_window", i32::MAX as usize)?.filter(|_| windowed))
}
