//! Small models with seeded random weights, whose every tensor shows in the logits.

mod blocks;
mod families;
mod parts;
#[cfg(test)]
mod tests;

use fastrand::Rng;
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
    /// Where a family has two kinds of layer, they alternate. In gemma4, those after the second share its caches.
    pub layers: usize,
    pub width: usize,
    pub inner: usize,
    /// Also a delta net's value heads and key heads.
    pub heads: usize,
    pub kv_heads: usize,
    /// In deepseek2, the latent's size. In gemma4, windowed layers have half of it.
    pub head_size: usize,
    /// Of the families that have one.
    pub window: usize,
    pub vocabulary: usize,
    /// With none, the networks are dense, and gemma4 has inputs for each layer.
    pub experts: usize,
    pub experts_used: usize,
    /// A factor on one input of each network, since trained models have a few that dwarf the rest.
    pub outlier: f32,
    /// Whether every token goes to the last expert, and the others' matrices are zeros.
    pub lone_expert: bool,
    /// For a family that usually rotates a whole head: how many of its values are rotated instead.
    pub rotated: Option<usize>,
    pub seed: u64,
}

impl Recipe {
    /// The smallest model that has all the family's features, and whole blocks of any format.
    pub fn new(family: Family, format: Format) -> Self {
        let (layers, head_size, experts) = match family {
            Family::Llama | Family::Qwen2 | Family::Qwen3 => (1, 64, 0),
            Family::Qwen3Moe => (1, 64, 4),
            Family::GptOss => (2, 64, 4),
            Family::DeepSeek2 => (2, 512, 4),
            Family::Qwen3Next | Family::Qwen35Moe => (2, 256, 4),
            Family::Qwen35 | Family::Gemma3 => (2, 256, 0),
            Family::Gemma4 => (4, 512, 0),
        };
        Self {
            family,
            format,
            wide_format: format,
            up_format: format,
            layers,
            width: 256,
            inner: 256,
            heads: 4,
            kv_heads: 2,
            head_size,
            window: 5,
            vocabulary: 320,
            experts,
            experts_used: 2,
            outlier: 1.0,
            lone_expert: false,
            rotated: None,
            seed: 1,
        }
    }

    /// A recipe for each family, and one more for each that takes another form with experts.
    pub fn every_kind(format: Format) -> impl Iterator<Item = Self> {
        let mixture = Self { experts: 4, layers: 2, ..Self::new(Family::Gemma4, format) };
        Family::ALL.iter().map(move |&family| Self::new(family, format)).chain([mixture])
    }

    /// The GGUF file.
    pub fn generate(&self) -> Vec<u8> {
        let (rng, writer) = (Rng::with_seed(self.seed), Writer::default());
        let mut model = Model { recipe: self, rng, writer, prefix: String::new() };
        model.writer.set("general.architecture", Value::Text(self.family.name().into()));
        model.tokenizer();
        model.family();
        if let Some(rotated) = self.rotated {
            model.count("rope.dimension_count", rotated);
        }
        model.writer.finish()
    }
}

/// A file being written.
struct Model<'a> {
    recipe: &'a Recipe,
    rng: Rng,
    writer: Writer,
    /// Of the tensors of the layer being written.
    prefix: String,
}

impl Model<'_> {
    fn set(&mut self, key: &str, value: Value) {
        self.writer.set(&format!("{}.{key}", self.recipe.family), value);
    }

    fn count(&mut self, key: &str, count: usize) {
        self.set(key, Value::Integer(count as i64));
    }

    fn layers(&mut self, write: impl Fn(&mut Self, usize)) {
        for layer in 0..self.recipe.layers {
            self.prefix = format!("blk.{layer}.");
            write(self, layer);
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

    fn values(&mut self, name: &str, shape: &[usize], mean: f32, spread: f32) {
        let mut values: Vec<_> =
            (0..shape.iter().product()).map(|_: usize| mean + spread * blocks::noise(&mut self.rng)).collect();
        match name {
            "ffn_norm.weight" => values[shape[0] / 3] *= self.recipe.outlier,
            "ffn_gate_inp.bias" if self.recipe.lone_expert => values[shape[0] - 1] += 20.0,
            _ => {}
        }
        self.writer.tensor(&format!("{}{name}", self.prefix), Format::F32, shape, bytemuck::cast_slice(&values));
    }

    fn norm(&mut self, name: &str, length: usize, mean: f32) {
        self.values(&format!("{name}.weight"), &[length], mean, 0.2 * mean);
    }

    fn bias(&mut self, name: &str, shape: &[usize]) {
        self.values(&format!("{name}.bias"), shape, 0.0, 0.3);
    }

    /// A matrix that maps inputs of size 1 to outputs of size `gain`.
    fn matrix(&mut self, name: &str, format: Format, shape: &[usize], gain: f32) {
        let format = if shape[0].is_multiple_of(format.block_values()) { format } else { Format::F16 };
        let spread = gain / (shape[0] as f32).sqrt();
        let count: usize = shape.iter().product();
        let live = if self.recipe.lone_expert && name.ends_with("_exps") { count / self.recipe.experts } else { count };
        let mut bytes = vec![0; format.bytes_for(count - live)];
        bytes.extend(blocks::weights(&mut self.rng, format, live, spread));
        self.writer.tensor(&format!("{}{name}.weight", self.prefix), format, shape, &bytes);
    }
}
