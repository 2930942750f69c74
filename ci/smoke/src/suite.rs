//! The cases: each family, each format, and the shapes that take kernels down their rarer paths.
//!
//! A simulated GPU runs all of them for every variant, so each is as small as its purpose allows.

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::check::Case;
use kiln_model::seeded::Recipe;

/// Every case, with its name.
pub fn suite() -> Vec<(String, Case)> {
    let families = Family::ALL.iter().map(|&family| (format!("family/{family}"), family_case(family)));
    let formats = Format::ALL.iter().map(|&format| (format!("format/{format}"), format_case(format)));
    let shapes = shape_cases().into_iter().map(|(name, case)| (format!("shape/{name}"), case));
    families.chain(formats).chain(shapes).collect()
}

/// A model of few weights. Its width is no whole block, so it is for floats alone.
fn slim(family: Family) -> Recipe {
    Recipe { width: 48, inner: 40, heads: 2, kv_heads: 1, vocabulary: 50, ..Recipe::new(family, Format::F16) }
}

/// In F16, where quantisation noise cannot hide a mistake.
fn family_case(family: Family) -> Case {
    Case::new(Recipe { layers: 2, heads: 4, kv_heads: 2, ..slim(family) })
}

fn format_case(format: Format) -> Case {
    let recipe = Recipe { heads: 2, kv_heads: 1, head_size: 128, vocabulary: 40, ..Recipe::new(Family::Llama, format) };
    Case::thorough(recipe)
}

fn shape_cases() -> Vec<(&'static str, Case)> {
    let llama = slim(Family::Llama);
    let with_prompts = |recipe: Recipe, prompts: &[u32]| {
        let step = vec![1; prompts.len()];
        Case { batches: vec![prompts.to_vec(), step.clone(), step], outputs: 4, ..Case::new(recipe) }
    };
    let mixed = |family| Recipe {
        wide_format: Format::Q6_K,
        up_format: Format::Q5_0,
        vocabulary: 40,
        ..Recipe::new(family, Format::Q4_K)
    };
    vec![
        ("mixed-formats", with_prompts(mixed(Family::Qwen2), &[5])),
        ("mixed-experts", with_prompts(Recipe { experts: 3, ..mixed(Family::Qwen3Moe) }, &[5])),
        (
            "ragged-blocks",
            with_prompts(
                Recipe {
                    format: Format::Q8_0,
                    up_format: Format::Q8_0,
                    wide_format: Format::Q4_0,
                    width: 96,
                    inner: 288,
                    ..llama.clone()
                },
                &[7],
            ),
        ),
        ("ragged-heads", with_prompts(Recipe { width: 37, heads: 3, head_size: 22, ..slim(Family::Qwen3) }, &[19])),
        ("wide-heads", with_prompts(Recipe { head_size: 256, ..slim(Family::Qwen3) }, &[37])),
        ("large-group", with_prompts(Recipe { heads: 10, head_size: 16, ..llama.clone() }, &[18])),
        ("long-prompt", with_prompts(Recipe { head_size: 128, ..llama.clone() }, &[290])),
        ("sequences", with_prompts(slim(Family::Qwen2), &[1, 1, 20, 1, 3])),
        (
            "many-experts",
            Case {
                outputs: 40,
                ..with_prompts(Recipe { experts: 37, experts_used: 5, ..slim(Family::Qwen3Moe) }, &[40])
            },
        ),
        ("large-vocabulary", Case { outputs: 1, top: 256, ..with_prompts(Recipe { vocabulary: 2100, ..llama }, &[2]) }),
    ]
}
