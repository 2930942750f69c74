//! Each family's file, with the names that published ones use.

use kiln_gguf::{Format, Value};

use super::{Model, Recipe};
use crate::Family;
use crate::plan::{DeltaNet, LatentAttention};

impl Model<'_> {
    pub fn family(&mut self) {
        match self.recipe.family {
            Family::Llama | Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => self.llama(),
            Family::GptOss => self.gpt_oss(),
            Family::DeepSeek2 => self.deepseek2(),
            Family::Qwen3Next | Family::Qwen35 | Family::Qwen35Moe => self.qwen_hybrid(),
            Family::Gemma3 => self.gemma3(),
            Family::Gemma4 => self.gemma4(),
        }
    }

    fn llama(&mut self) {
        let Recipe { family, head_size, rotated, .. } = *self.recipe;
        self.trunk(family == Family::Qwen3);
        if family == Family::Llama {
            self.values("rope_freqs.weight", &[rotated.unwrap_or(head_size) / 2], 2.0, 0.5);
        }
        self.layers(|model, _| {
            model.attention(false);
            match family {
                Family::Llama => {}
                Family::Qwen2 => model.attention_biases(),
                _ => model.head_norms(),
            }
            model.stream_norm("ffn_norm");
            model.network();
        });
    }

    fn gpt_oss(&mut self) {
        let Recipe { width, inner, heads, window, experts, .. } = *self.recipe;
        self.trunk(false);
        self.count("attention.sliding_window", window);
        self.set("rope.scaling.type", Value::Text("yarn".into()));
        self.set("rope.scaling.factor", Value::Float(4.0));
        self.count("rope.scaling.original_context_length", 256);
        self.layers(|model, _| {
            model.attention(false);
            model.attention_biases();
            model.bias("attn_output", &[width]);
            model.values("attn_sinks.weight", &[heads], 3.0, 1.5);
            model.stream_norm("post_attention_norm");
            model.router();
            // Large enough to reach the clamps.
            model.mlp("_exps", &[experts], [4.0, 0.1]);
            for (name, rows) in [("ffn_gate_exps", inner), ("ffn_up_exps", inner), ("ffn_down_exps", width)] {
                model.bias(name, &[rows, experts]);
            }
        });
    }

    /// The sizes are in GLM-4.7-Flash's proportion to the latent's.
    fn deepseek2(&mut self) {
        let Recipe { format, wide_format, width, inner, heads, head_size: rank, experts, .. } = *self.recipe;
        let rotary = (rank / 8).next_multiple_of(2).clamp(2, LatentAttention::MAX_ROTARY);
        let (unrotated, value_size) = ((3 * rank).div_ceil(8), rank.div_ceil(2));
        self.trunk(false);
        self.count("attention.q_lora_rank", inner);
        self.count("attention.kv_lora_rank", rank);
        self.count("attention.key_length_mla", unrotated + rotary);
        self.count("attention.value_length_mla", value_size);
        self.count("rope.dimension_count", rotary);
        let dense_layers = if experts == 0 { self.recipe.layers } else { self.recipe.layers / 2 };
        self.count("leading_dense_block_count", dense_layers);
        self.set("expert_weights_norm", Value::Bool(true));
        self.set("expert_weights_scale", Value::Float(1.8));
        self.layers(|model, layer| {
            model.stream_norm("attn_norm");
            model.projection("attn_q_a", inner, 2.0);
            model.norm("attn_q_a_norm", inner, 1.0);
            model.matrix("attn_q_b", format, &[inner, heads * (unrotated + rotary)], 1.5);
            model.projection("attn_kv_a_mqa", rank + rotary, 1.5);
            model.norm("attn_kv_a_norm", rank, 1.0);
            model.matrix("attn_k_b", format, &[unrotated, rank, heads], 0.6);
            model.matrix("attn_v_b", wide_format, &[rank, value_size, heads], 1.0);
            model.matrix("attn_output", format, &[heads * value_size, width], 2.0);
            model.stream_norm("ffn_norm");
            model.mlp(if layer < dense_layers { "" } else { "_shexp" }, &[], [1.0; 2]);
            if layer >= dense_layers {
                model.network();
                model.bias("exp_probs_b", &[experts]);
            }
        });
    }

    fn qwen_hybrid(&mut self) {
        let Recipe { width, heads, kv_heads, head_size, experts, .. } = *self.recipe;
        self.trunk(false);
        self.count("full_attention_interval", 2);
        self.count("rope.dimension_count", head_size.div_ceil(4).next_multiple_of(2));
        self.count("ssm.conv_kernel", DeltaNet::TAPS);
        self.count("ssm.state_size", DeltaNet::HEAD_SIZE);
        self.count("ssm.group_count", kv_heads);
        self.count("ssm.time_step_rank", heads);
        self.layers(|model, layer| {
            if layer % 2 == 0 {
                model.delta_net();
            } else {
                model.attention(true);
                model.head_norms();
            }
            model.stream_norm("post_attention_norm");
            model.network();
            if experts > 0 {
                model.matrix("ffn_gate_inp_shexp", Format::F32, &[width], 1.0);
                model.mlp("_shexp", &[], [1.2; 2]);
            }
        });
    }

    fn delta_net(&mut self) {
        let Recipe { family, format, wide_format, width, heads, kv_heads, .. } = *self.recipe;
        let (values, channels) = (heads * DeltaNet::HEAD_SIZE, (2 * kv_heads + heads) * DeltaNet::HEAD_SIZE);
        self.stream_norm("attn_norm");
        self.matrix("attn_qkv", wide_format, &[width, channels], 1.0);
        self.projection("attn_gate", values, 1.0);
        if family == Family::Qwen3Next {
            self.projection("ssm_ba", 2 * heads, 1.0);
        } else {
            self.projection("ssm_beta", heads, 1.0);
            self.projection("ssm_alpha", heads, 1.0);
        }
        self.values("ssm_conv1d.weight", &[DeltaNet::TAPS, channels], 0.0, 0.5);
        self.bias("ssm_dt", &[heads]);
        self.values("ssm_a", &[heads], -0.2, 0.1);
        self.norm("ssm_norm", DeltaNet::HEAD_SIZE, 1.0);
        self.matrix("ssm_out", format, &[values, width], 2.0);
    }

    fn gemma3(&mut self) {
        self.trunk(true);
        self.count("attention.sliding_window", self.recipe.window);
        self.count("attention.sliding_window_pattern", 2);
        self.set("rope.scaling.factor", Value::Float(2.0));
        self.layers(|model, _| {
            model.attention(false);
            model.head_norms();
            model.gemma_network();
        });
    }

    fn gemma4(&mut self) {
        let Recipe { format, wide_format, layers, width, inner, kv_heads, head_size, experts, .. } = *self.recipe;
        let sizes = [(head_size / 2).next_multiple_of(2), head_size];
        self.trunk(true);
        self.count("attention.sliding_window", self.recipe.window);
        self.set("attention.sliding_window_pattern", Value::Integers((1..=layers as i64).map(|n| n % 2).collect()));
        self.count("attention.shared_kv_layers", layers.saturating_sub(2));
        self.count("attention.key_length_swa", sizes[0]);
        self.set("final_logit_softcapping", Value::Float(6.0));
        if layers > 1 {
            self.values("rope_freqs.weight", &[head_size / 2], 2.0, 0.5);
        }
        if experts == 0 {
            self.count("embedding_length_per_layer_input", inner);
            let gain = (layers as f32).sqrt();
            self.matrix("per_layer_token_embd", format, &[layers * inner, self.recipe.vocabulary], gain);
            self.projection("per_layer_model_proj", layers * inner, 1.0);
            self.norm("per_layer_proj_norm", inner, 1.0);
        }
        self.layers(|model, layer| {
            let size = sizes[layer % 2];
            model.queries(size, false);
            // The scores are not scaled again.
            model.norm("attn_q_norm", size, 1.5 / (size as f32).sqrt());
            if layer < 2 {
                model.projection("attn_k", kv_heads * size, 2.0);
                model.norm("attn_k_norm", size, 1.0);
            }
            if layer == 0 {
                model.matrix("attn_v", wide_format, &[width, kv_heads * size], 2.0);
            }
            model.gemma_network();
            model.values("layer_output_scale.weight", &[1], 0.7, 0.05);
            if experts > 0 {
                return model.gemma_experts();
            }
            model.projection("inp_gate", inner, 1.0);
            model.matrix("proj", format, &[inner, width], 1.0);
            model.norm("post_norm", width, 0.4);
        });
    }

    fn gemma_network(&mut self) {
        self.norm("post_attention_norm", self.recipe.width, 0.7);
        self.stream_norm("ffn_norm");
        self.mlp("", &[], [1.2; 2]);
        self.norm("post_ffw_norm", self.recipe.width, 0.5);
    }

    fn gemma_experts(&mut self) {
        let Recipe { format, wide_format, width, inner, experts, .. } = *self.recipe;
        self.router();
        self.values("ffn_gate_inp.scale", &[width], (width as f32).sqrt(), 0.3 * (width as f32).sqrt());
        self.matrix("ffn_gate_up_exps", format, &[width, 2 * inner, experts], 1.2);
        self.matrix("ffn_down_exps", wide_format, &[inner, width, experts], 1.2);
        self.values("ffn_down_exps.scale", &[experts], 1.0, 0.3);
        ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"].into_iter().for_each(|name| self.stream_norm(name));
    }
}
