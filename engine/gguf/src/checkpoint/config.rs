//! `config.json` as GGUF metadata. A setting that would change the model's answers is translated or refused.

use std::f64::consts::TAU;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::{CONFIG, json};
use crate::Value;
use crate::header::Header;

const MAX_HEAD_SIZE: u32 = 1 << 16;

/// What is asked first, since another family's settings have other names.
#[derive(Deserialize)]
struct Kind {
    model_type: String,
    quantization_config: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
pub struct Config {
    model_type: String,
    pub vocab_size: u32,
    pub tie_word_embeddings: Option<bool>,
    hidden_size: u32,
    intermediate_size: u32,
    hidden_act: Option<String>,
    num_hidden_layers: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    rms_norm_eps: f32,
    max_position_embeddings: u32,
    sliding_window: Option<u32>,
    use_sliding_window: Option<bool>,
    rope_theta: Option<f64>,
    rope_scaling: Option<Rope>,
    /// Holds both of the above since `transformers` 5.
    rope_parameters: Option<Rope>,
}

#[derive(Clone, Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    /// Its older name. Some files have both.
    r#type: Option<String>,
    rope_theta: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<u32>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    attention_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale_all_dim: Option<f64>,
    truncate: Option<bool>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        const ADVICE: &str = "use a GGUF of this model";
        let Kind { model_type, quantization_config } = json::required(folder, CONFIG)?;
        let is_known = ["llama", "mistral", "qwen2", "qwen3"].contains(&model_type.as_str());
        ensure!(
            is_known,
            "Kiln reads llama, mistral, qwen2 and qwen3 from safetensors, not {model_type:.80?}; {ADVICE}"
        );
        ensure!(quantization_config.is_none(), "Kiln does not read quantised safetensors; {ADVICE}");
        json::required(folder, CONFIG)
    }

    /// Returns what divides the frequency of each rotated pair, if the model has such a table.
    pub fn describe(&self, header: &mut Header) -> Result<Option<Vec<f32>>> {
        let activation = self.hidden_act.as_deref().unwrap_or("silu");
        ensure!(["silu", "swish"].contains(&activation), "the activation {activation:.80?} is not supported");
        let head_size = self.head_dim.or(self.hidden_size.checked_div(self.num_attention_heads)).unwrap_or(0);
        ensure!((2..=MAX_HEAD_SIZE).contains(&head_size), "{CONFIG} gives heads the absurd size {head_size}");
        // These families' plans have no window, which changes nothing for a text that fits it.
        let has_window = self.use_sliding_window.unwrap_or(self.model_type == "mistral");
        let context = self.sliding_window.filter(|_| has_window).unwrap_or(u32::MAX).min(self.max_position_embeddings);

        let family = if self.model_type == "mistral" { "llama" } else { &self.model_type };
        header.set("general.architecture", Value::Text(family.into()));
        let mut set = |key: &str, value: Value| header.set(&format!("{family}.{key}"), value);
        for (key, count) in [
            ("block_count", self.num_hidden_layers),
            ("context_length", context),
            ("embedding_length", self.hidden_size),
            ("feed_forward_length", self.intermediate_size),
            ("attention.head_count", self.num_attention_heads),
            ("attention.head_count_kv", self.num_key_value_heads.unwrap_or(self.num_attention_heads)),
            ("attention.key_length", head_size),
        ] {
            set(key, Value::Integer(count.into()));
        }
        set("attention.layer_norm_rms_epsilon", Value::Float(self.rms_norm_eps));
        // Kiln's own key: the converter would reorder a llama's query and key rows instead.
        set("rope.pairs_halves", Value::Bool(true));
        self.describe_rope(head_size, set)
    }

    fn describe_rope(&self, head_size: u32, mut set: impl FnMut(&str, Value)) -> Result<Option<Vec<f32>>> {
        let rope = self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default();
        let bases = [&self.rope_scaling, &self.rope_parameters].into_iter().flatten().map(|rope| rope.rope_theta);
        let base = bases.chain([self.rope_theta]).flatten().next().unwrap_or(10_000.0);
        set("rope.freq_base", Value::Float(base as f32));

        let kind = rope.rope_type.as_deref().or(rope.r#type.as_deref()).unwrap_or("default");
        let factor = rope.factor.filter(|&factor| factor > 0.0);
        let factor = factor.with_context(|| format!("the RoPE scaling {kind:.80?} has no factor above 0"));
        let original = rope.original_max_position_embeddings.unwrap_or(self.max_position_embeddings);
        match kind {
            // Dynamic scaling starts only past the trained context.
            "default" | "dynamic" => {}
            "linear" => set("rope.scaling.factor", Value::Float(factor? as f32)),
            "yarn" => {
                let betas = (rope.beta_fast.unwrap_or(32.0), rope.beta_slow.unwrap_or(1.0));
                let is_plain = betas == (32.0, 1.0) && rope.mscale_all_dim.is_none() && rope.truncate != Some(false);
                ensure!(
                    is_plain,
                    "YaRN with its own beta_fast, beta_slow, mscale_all_dim or truncate is not supported"
                );
                let factor = factor?;
                let usual = 1.0 + 0.1 * factor.max(1.0).ln();
                set("rope.scaling.type", Value::Text(kind.into()));
                set("rope.scaling.factor", Value::Float(factor as f32));
                set("rope.scaling.original_context_length", Value::Integer(original.into()));
                set("rope.scaling.attn_factor", Value::Float((rope.attention_factor.unwrap_or(usual) / usual) as f32));
            }
            "llama3" => {
                let (factor, low, high) =
                    (factor?, rope.low_freq_factor.unwrap_or(1.0), rope.high_freq_factor.unwrap_or(4.0));
                // A pair that turns `high` times in the original context keeps its speed; below `low` it is slowed.
                let divisor = |pair: u32| {
                    let turns = f64::from(original) / TAU / base.powf(f64::from(2 * pair) / f64::from(head_size));
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (kept + (1.0 - kept) / factor).recip() as f32
                };
                return Ok(Some((0..head_size / 2).map(divisor).collect()));
            }
            other => bail!("the RoPE scaling {other:.80?} is not supported"),
        }
        Ok(None)
    }
}
