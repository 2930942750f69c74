//! Safetensors checkpoints, as `transformers` saves them, seen as the GGUF that llama.cpp's converter would make.
//!
//! Only names and settings are translated. The weights are read where they lie, in the type that they have.

mod config;
mod json;
mod pipeline;
mod safetensors;
mod tokenizer;
mod tokens;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::header::{Header, MAX_TENSORS};
use crate::{Format, Gguf, Part, Tensor};
use config::Config;
pub use json::MAX_SETTINGS_BYTES;

const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TEMPLATE: &str = "chat_template.jinja";
pub const INDEX: &str = "model.safetensors.index.json";
pub const WEIGHTS: &str = "model.safetensors";

/// Every file that is read, but for the weights.
pub const SETTINGS: [&str; 6] = [CONFIG, TOKENIZER_CONFIG, GENERATION_CONFIG, TEMPLATE, TOKENIZER, INDEX];

/// The name of a module in a checkpoint, and in a GGUF.
const MODULES: [(&str, &str); 3] =
    [("model.embed_tokens", "token_embd"), ("model.norm", "output_norm"), ("lm_head", "output")];
const LAYER_MODULES: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

/// The names of the files that hold a checkpoint's weights, which need not be there yet. One of a family that Kiln
/// does not read is an error.
pub fn weights(folder: &Path) -> Result<Vec<String>> {
    Config::read(folder)?;
    shards(folder)
}

/// Finds what is wrong with a checkpoint's settings, if anything, without its weights.
pub fn check(folder: &Path) -> Result<()> {
    let config = Config::read(folder)?;
    config.describe(&mut Header::default())?;
    tokenizer::describe(folder, &config, &mut Header::default())
}

/// The checkpoint's folder, if `path` is that or a file of weights in it.
pub fn folder(path: &Path) -> Option<&Path> {
    let is_weights = path.ends_with(INDEX) || path.extension().is_some_and(|ending| ending == "safetensors");
    if path.is_dir() { Some(path) } else { path.parent().filter(|_| is_weights) }
}

/// All but the tokenizer. `path` is what led to `folder`.
pub(crate) fn open(folder: &Path, path: &Path) -> Result<Gguf> {
    let (config, mut header, mut parts) = (Config::read(folder)?, Header::default(), Vec::new());
    let mut memory = Vec::new();
    if let Some(divisors) = config.describe(&mut header)? {
        let (name, shape) = ("rope_freqs.weight".into(), [divisors.len(), 1, 1, 1]);
        header.add(Tensor { name, format: Format::F32, shape, part: None, offset: 0, runs: None })?;
        memory = bytemuck::cast_slice(&divisors).to_vec();
    }
    for shard in shards(folder)? {
        let mut add = || {
            let part = Part::open(&folder.join(&shard))?;
            for tensor in safetensors::tensors(&part)? {
                if let Some(name) = gguf_name(&tensor.name)? {
                    header.add(Tensor { name, part: Some(parts.len()), ..tensor })?;
                }
            }
            ensure!(header.tensors.len() as u64 <= MAX_TENSORS, "the model has more than {MAX_TENSORS} tensors");
            parts.push(part);
            Ok(())
        };
        add().with_context(|| format!("in {}", shard.escape_debug()))?;
    }
    let is_meant = path == folder || path.ends_with(INDEX) || parts.iter().any(|part| part.path == path);
    ensure!(is_meant, "it is not among the weights of the checkpoint in its folder");
    let has_output = header.tensors.contains_key("output.weight") || config.tie_word_embeddings != Some(false);
    ensure!(has_output, "it lacks lm_head.weight, and {CONFIG} says that the embedding does not stand in for it");
    Ok(Gguf { header, parts, memory })
}

/// Apart from [`open`], so that the variants' libraries hold none of it.
pub(crate) fn add_tokenizer(folder: &Path, mut model: Gguf) -> Result<Gguf> {
    tokenizer::describe(folder, &Config::read(folder)?, &mut model.header)?;
    Ok(model)
}

fn shards(folder: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index = if folder.join(WEIGHTS).exists() { None } else { json::optional::<Index>(folder, INDEX)? };
    let Some(index) = index else { return Ok(vec![WEIGHTS.into()]) };
    let shards = BTreeSet::from_iter(index.weight_map.into_values());
    for shard in &shards {
        let is_beside = Path::new(shard).components().eq([Component::Normal(shard.as_ref())]);
        ensure!(is_beside, "{INDEX} names {shard:.80?}, which is not a file beside it");
    }
    ensure!(!shards.is_empty(), "{INDEX} names no weights");
    Ok(shards.into_iter().collect())
}

/// `None` for a table that old checkpoints saved, and that follows from the settings.
fn gguf_name(name: &str) -> Result<Option<String>> {
    let translate = |table: &[(&str, &str)], name: &str| {
        let (module, kind) = name.rsplit_once('.')?;
        table.iter().find(|entry| entry.0 == module).map(|entry| format!("{}.{kind}", entry.1))
    };
    let translated = match name.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, rest)) => translate(&LAYER_MODULES, rest).map(|name| format!("blk.{layer}.{name}")),
        None => translate(&MODULES, name),
    };
    if translated.is_none() && !name.ends_with(".rotary_emb.inv_freq") {
        bail!("the tensor {name:.80?} is no part of a dense model that writes text");
    }
    Ok(translated)
}
