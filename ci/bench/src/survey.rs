//! Small seeded models with layers of a realistic size: one for each tensor type, and one for each family.

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::seeded::Recipe;

/// Each with its name.
pub fn recipes() -> impl Iterator<Item = (String, Recipe)> {
    let types = Format::ALL.iter().map(|&format| Recipe::new(Family::Llama, format));
    let families = Recipe::every_kind(Format::Q4_K).filter(|recipe| recipe.family != Family::Llama);
    types.chain(families).map(|recipe| {
        let (kind, recipe) = if recipe.experts > 0 {
            (" with experts", Recipe { inner: 512, experts: 16, experts_used: 4, ..recipe })
        } else {
            ("", Recipe { inner: 4096, ..recipe })
        };
        let heads = (2048 / recipe.head_size).max(8);
        let kv_heads = if recipe.family == Family::DeepSeek2 { 1 } else { heads / 4 };
        let sizes = Recipe { layers: 4, width: 2048, heads, kv_heads, window: 128, vocabulary: 4096, ..recipe };
        (format!("{}{kind} {}", recipe.family, recipe.format), sizes)
    })
}
