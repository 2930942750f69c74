//! The settings and tensors that several families write alike.

use kiln_gguf::{Format, Value};

use super::{Model, Recipe};
use crate::Family;

impl Model<'_> {
    /// The settings that every family has, the embedding and the output.
    pub fn trunk(&mut self, tied: bool) {
        let Recipe { format, layers, width, heads, kv_heads, head_size, vocabulary, experts, .. } = *self.recipe;
        self.count("block_count", layers);
        self.count("context_length", 8192);
        self.count("embedding_length", width);
        self.count("feed_forward_length", self.recipe.inner);
        self.count("attention.head_count", heads);
        self.count("attention.head_count_kv", kv_heads);
        self.count("attention.key_length", head_size);
        self.count("attention.value_length", head_size);
        self.set("attention.layer_norm_rms_epsilon", Value::Float(1e-3));
        self.set("rope.freq_base", Value::Float(1000.0));
        if experts > 0 {
            self.count("expert_count", experts);
            self.count("expert_used_count", self.recipe.experts_used);
            self.count("expert_feed_forward_length", self.recipe.inner);
        }
        if tied {
            // The norm's signs are mixed, or every token would predict itself.
            self.matrix("token_embd", format, &[width, vocabulary], 1.0);
            self.values("output_norm.weight", &[width], 0.0, 2.0);
        } else {
            self.matrix("token_embd", format, &[width, vocabulary], (width as f32).sqrt());
            self.norm("output_norm", width, 2.0);
            self.matrix("output", format, &[width, vocabulary], 1.0);
        }
    }

    pub fn stream_norm(&mut self, name: &str) {
        self.norm(name, self.recipe.width, 1.0);
    }

    /// A matrix that reads the residual stream.
    pub fn projection(&mut self, name: &str, rows: usize, gain: f32) {
        self.matrix(name, self.recipe.format, &[self.recipe.width, rows], gain);
    }

    /// All of attention but its keys and values. A gate doubles the rows of the queries.
    pub fn queries(&mut self, head_size: usize, gated: bool) {
        let Recipe { format, width, heads, .. } = *self.recipe;
        self.stream_norm("attn_norm");
        self.projection("attn_q", (heads * head_size) << usize::from(gated), 1.5);
        self.matrix("attn_output", format, &[heads * head_size, width], 2.0);
    }

    pub fn attention(&mut self, gated: bool) {
        let Recipe { wide_format, width, kv_heads, head_size, .. } = *self.recipe;
        self.queries(head_size, gated);
        self.projection("attn_k", kv_heads * head_size, 1.0);
        self.matrix("attn_v", wide_format, &[width, kv_heads * head_size], 1.0);
    }

    pub fn attention_biases(&mut self) {
        let Recipe { heads, kv_heads, head_size, .. } = *self.recipe;
        for (name, heads) in [("attn_q", heads), ("attn_k", kv_heads), ("attn_v", kv_heads)] {
            self.bias(name, &[heads * head_size]);
        }
    }

    pub fn head_norms(&mut self) {
        self.norm("attn_q_norm", self.recipe.head_size, 1.5);
        self.norm("attn_k_norm", self.recipe.head_size, 1.0);
    }

    /// Experts if the recipe has some, and else one network.
    pub fn network(&mut self) {
        if self.recipe.experts == 0 {
            return self.mlp("", &[], [1.2; 2]);
        }
        self.router();
        self.mlp("_exps", &[self.recipe.experts], [1.2; 2]);
    }

    pub fn router(&mut self) {
        let Recipe { family, width, experts, lone_expert, .. } = *self.recipe;
        self.matrix("ffn_gate_inp", Format::F32, &[width, experts], 1.5);
        if family == Family::GptOss || lone_expert {
            self.bias("ffn_gate_inp", &[experts]);
        }
    }

    pub fn mlp(&mut self, suffix: &str, stack: &[usize], [gain, down_gain]: [f32; 2]) {
        let Recipe { format, wide_format, up_format, width, inner, .. } = *self.recipe;
        for (part, format, shape, gain) in [
            ("gate", format, [width, inner], gain),
            ("up", up_format, [width, inner], gain),
            ("down", wide_format, [inner, width], down_gain),
        ] {
            self.matrix(&format!("ffn_{part}{suffix}"), format, &[&shape[..], stack].concat(), gain);
        }
    }
}
