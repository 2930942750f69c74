//! For each tensor type, a seeded llama of four layers, which are large enough to be read from memory.

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::seeded::Recipe;

pub fn recipes() -> impl Iterator<Item = Recipe> {
    Format::ALL.iter().map(|&format| {
        let recipe = Recipe::new(Family::Llama, format);
        Recipe { layers: 4, width: 2048, inner: 4096, heads: 32, kv_heads: 8, vocabulary: 4096, ..recipe }
    })
}
