//! Small models with seeded random weights, whose every tensor shows in the logits.

use fastrand::Rng;
use half::{bf16, f16};
use kiln_gguf::{Format, Value, Writer};

use crate::Family;

/// A model to generate. A row that is not whole blocks of its format is stored as F16.
#[derive(Clone, Debug)]
pub struct Recipe {
    pub family: Family,
    pub format: Format,
    /// For the value and down matrices, which real files store with more bits.
    pub wide_format: Format,
    /// For the up matrices, which a few real files store unlike their gates.
    pub up_format: Format,
    pub layers: usize,
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    /// Of the family that has experts.
    pub experts: usize,
    pub experts_used: usize,
    pub seed: u64,
}

impl Recipe {
    /// The smallest model that still has whole blocks of any format.
    pub fn new(family: Family, format: Format) -> Self {
        Self {
            family,
            format,
            wide_format: format,
            up_format: format,
            layers: 1,
            width: 256,
            inner: 256,
            heads: 4,
            kv_heads: 2,
            head_size: 64,
            vocabulary: 320,
            experts: 4,
            experts_used: 2,
            seed: 1,
        }
    }

    /// The GGUF file.
    pub fn generate(&self) -> Vec<u8> {
        let mut model = Model { recipe: self, rng: Rng::with_seed(self.seed), writer: Writer::default() };
        model.settings();
        model.tokenizer();
        model.trunk();
        (0..self.layers).for_each(|layer| model.layer(&format!("blk.{layer}")));
        model.writer.finish()
    }
}

struct Model<'a> {
    recipe: &'a Recipe,
    rng: Rng,
    writer: Writer,
}

impl Model<'_> {
    fn settings(&mut self) {
        let recipe = self.recipe;
        self.writer.set("general.architecture", Value::Text(recipe.family.name().into()));
        let mut set = |key: &str, value| self.writer.set(&format!("{}.{key}", recipe.family), value);
        let count = |count: usize| Value::Integer(count as i64);
        set("block_count", count(recipe.layers));
        set("context_length", count(8192));
        set("embedding_length", count(recipe.width));
        set("feed_forward_length", count(recipe.inner));
        set("attention.head_count", count(recipe.heads));
        set("attention.head_count_kv", count(recipe.kv_heads));
        set("attention.key_length", count(recipe.head_size));
        set("attention.value_length", count(recipe.head_size));
        set("attention.layer_norm_rms_epsilon", Value::Float(1e-3));
        set("rope.freq_base", Value::Float(1000.0));
        if recipe.family == Family::Qwen3Moe {
            set("expert_count", count(recipe.experts));
            set("expert_used_count", count(recipe.experts_used));
            set("expert_feed_forward_length", count(recipe.inner));
        }
    }

    /// SentencePiece: three special tokens, the bytes, then made-up words.
    fn tokenizer(&mut self) {
        let specials = [("<unk>", 2), ("<s>", 3), ("</s>", 3)].map(|(text, kind)| (text.to_owned(), kind));
        let bytes = (0..=255).map(|byte: u8| (format!("<0x{byte:02X}>"), 6));
        let words = (0..).map(|word: usize| (format!("▁w{word}"), 1));
        let tokens = specials.into_iter().chain(bytes).chain(words).take(self.recipe.vocabulary);
        let (texts, kinds): (Vec<_>, Vec<_>) = tokens.unzip();
        let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";
        self.writer.set("tokenizer.chat_template", Value::Text(template.into()));
        self.writer.set("tokenizer.ggml.model", Value::Text("llama".into()));
        self.writer.set("tokenizer.ggml.scores", Value::Floats(vec![0.0; texts.len()]));
        self.writer.set("tokenizer.ggml.tokens", Value::Strings(texts.iter().collect()));
        self.writer.set("tokenizer.ggml.token_type", Value::Integers(kinds));
        self.writer.set("tokenizer.ggml.bos_token_id", Value::Integer(1));
        self.writer.set("tokenizer.ggml.eos_token_id", Value::Integer(2));
    }

    fn trunk(&mut self) {
        let Recipe { family, format, width, vocabulary, head_size, .. } = *self.recipe;
        if family == Family::Qwen3 {
            // Tied. The norm's signs are mixed, or every token would predict itself.
            self.matrix("token_embd", format, &[width, vocabulary], 1.0);
            self.vector("output_norm.weight", width, 0.0, 2.0);
        } else {
            self.matrix("token_embd", format, &[width, vocabulary], (width as f32).sqrt());
            self.vector("output_norm.weight", width, 2.0, 0.4);
            self.matrix("output", format, &[width, vocabulary], 1.0);
        }
        if family == Family::Llama {
            self.vector("rope_freqs.weight", head_size / 2, 2.0, 0.5);
        }
    }

    fn layer(&mut self, block: &str) {
        let Recipe { family, format, wide_format, up_format, width, inner, head_size, experts, .. } = *self.recipe;
        let (queries, keys) = (self.recipe.heads * head_size, self.recipe.kv_heads * head_size);
        self.vector(&format!("{block}.attn_norm.weight"), width, 1.0, 0.2);
        for (part, format, rows, gain) in
            [("q", format, queries, 1.5), ("k", format, keys, 1.0), ("v", wide_format, keys, 1.0)]
        {
            self.matrix(&format!("{block}.attn_{part}"), format, &[width, rows], gain);
            if family == Family::Qwen2 {
                self.vector(&format!("{block}.attn_{part}.bias"), rows, 0.0, 0.3);
            }
        }
        if matches!(family, Family::Qwen3 | Family::Qwen3Moe) {
            self.vector(&format!("{block}.attn_q_norm.weight"), head_size, 1.5, 0.3);
            self.vector(&format!("{block}.attn_k_norm.weight"), head_size, 1.0, 0.2);
        }
        self.matrix(&format!("{block}.attn_output"), format, &[queries, width], 2.0);

        self.vector(&format!("{block}.ffn_norm.weight"), width, 1.0, 0.2);
        let (suffix, stack) = if family == Family::Qwen3Moe { ("_exps", vec![experts]) } else { ("", vec![]) };
        if family == Family::Qwen3Moe {
            self.matrix(&format!("{block}.ffn_gate_inp"), Format::F32, &[width, experts], 1.5);
        }
        let parts = [
            ("gate", format, [width, inner]),
            ("up", up_format, [width, inner]),
            ("down", wide_format, [inner, width]),
        ];
        for (part, format, shape) in parts {
            self.matrix(&format!("{block}.ffn_{part}{suffix}"), format, &[&shape[..], &stack].concat(), 1.2);
        }
    }

    /// Uniform, with a standard deviation of 1.
    fn noise(&mut self) -> f32 {
        (self.rng.f32() - 0.5) * 12f32.sqrt()
    }

    fn vector(&mut self, name: &str, length: usize, mean: f32, spread: f32) {
        let values: Vec<_> = (0..length).map(|_| mean + spread * self.noise()).collect();
        self.writer.tensor(name, Format::F32, &[length], bytemuck::cast_slice(&values));
    }

    /// A matrix that maps inputs of size 1 to outputs of size `gain`.
    fn matrix(&mut self, name: &str, format: Format, shape: &[usize], gain: f32) {
        let format = if shape[0].is_multiple_of(format.block_values()) { format } else { Format::F16 };
        let spread = gain / (shape[0] as f32).sqrt();
        let mut bytes = vec![0; format.bytes_for(shape.iter().product())];
        for block in bytes.chunks_mut(format.block_bytes()) {
            self.block(format, spread, block);
        }
        self.writer.tensor(&format!("{name}.weight"), format, shape, &bytes);
    }

    /// Random codes under a scale that gives about this spread.
    fn block(&mut self, format: Format, spread: f32, block: &mut [u8]) {
        let value = spread * self.noise();
        // Where the f16 scale lies, and the spread of random codes under a scale of 1.
        let (scale_at, unit_spread) = match format {
            Format::F32 => return block.copy_from_slice(&value.to_le_bytes()),
            Format::F16 => return block.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            Format::BF16 => return block.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            Format::Q8_0 => (0, 74.0),
            Format::Q4_0 => (0, 4.6),
            Format::Q5_0 => (0, 9.2),
            Format::Q4_K => (0, 180.0),
            Format::Q5_K => (0, 360.0),
            Format::Q6_K => (208, 1370.0),
            Format::IQ3_S => (0, 140.0),
            Format::IQ4_XS => (0, 1250.0),
        };
        self.rng.fill(block);
        let scale = spread / unit_spread * (1.0 + 0.2 * self.noise());
        let mut set_half = |at: usize, value| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
        if let Format::Q4_K | Format::Q5_K = format {
            set_half(0, scale);
            set_half(2, scale * if format == Format::Q4_K { 7.5 } else { 15.5 });
            // Each group's minimum shares its top bits with its scale, which centres the values.
            for i in 0..4 {
                block[8 + i] = block[4 + i] & 0xf0 | block[8 + i] & 0x0f;
            }
        } else {
            set_half(scale_at, scale.copysign(value));
        }
        if format == Format::Q8_0 {
            // No quantiser writes -128, and vector kernels may rely on that.
            block[2..].iter_mut().filter(|code| **code == 0x80).for_each(|code| *code = 0);
        }
    }
}
