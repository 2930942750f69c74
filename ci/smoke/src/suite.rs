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
    let experts = Format::ALL
        .iter()
        .flat_map(|&format| experts_cases(format).map(|(name, case)| (format!("experts/{name}-{format}"), case)));
    let depths = [64, 128, 256, 512].map(|head_size| (format!("depth/{head_size}"), depth_case(head_size)));
    let blocks = block_cases().into_iter().map(|(name, case)| (format!("block/{name}"), case));
    let shapes = shape_cases().into_iter().map(|(name, case)| (format!("shape/{name}"), case));
    let extremes = extreme_cases().map(|(name, case)| (format!("extreme/{name}"), case));
    families.chain(formats).chain(experts).chain(depths).chain(blocks).chain(shapes).chain(extremes).collect()
}

/// A model of few weights. Its width is no whole block, so it is for floats alone.
fn slim(family: Family) -> Recipe {
    Recipe { width: 48, inner: 40, heads: 2, kv_heads: 1, vocabulary: 50, ..Recipe::new(family, Format::F16) }
}

/// In F16, where quantisation noise cannot hide a mistake.
fn family_case(family: Family) -> Case {
    let recipe = slim(family);
    Case::new(Recipe { layers: recipe.layers.max(2), heads: 4, kv_heads: 2, ..recipe })
}

/// A matmul is unrolled over its tokens, so each size of block is run full and nearly empty, and every token's logits
/// are compared. That many outputs at once need as many sequences. The family has biases.
fn format_case(format: Format) -> Case {
    let recipe = Recipe { heads: 2, kv_heads: 1, vocabulary: 40, ..Recipe::new(Family::Qwen2, format) };
    let batches = vec![vec![1; 128], vec![65], vec![64], vec![17], vec![16], vec![2], vec![1]];
    Case { batches, outputs: 65, ..Case::new(Recipe { head_size: 128, ..recipe }) }
}

/// Every format's kernels have their own copy of the routing, and of the steps from one block of columns to the next.
/// A chain of matvecs also has its own copy of the formats that files mix in.
fn experts_cases(format: Format) -> [(&'static str, Case); 3] {
    let recipe = Recipe { heads: 1, kv_heads: 1, vocabulary: 16, ..Recipe::new(Family::Qwen3Moe, format) };
    [
        ("wide", Case::feeding(Recipe { width: 512, experts: 3, experts_used: 3, ..recipe }, &[5, 1])),
        ("mixed", Case::feeding(Recipe { wide_format: Format::Q6_K, ..recipe.clone() }, &[1, 1])),
        ("many", Case::feeding(Recipe { inner: 8, experts: 27, experts_used: 5, ..recipe }, &[1; 10])),
    ]
}

/// Decoding after a prompt so long that the cache is split among blocks.
fn depth_case(head_size: usize) -> Case {
    let kv_heads = if head_size < 512 { 2 } else { 1 };
    let recipe = Recipe { head_size, heads: 2 * kv_heads, kv_heads, ..slim(Family::Qwen3) };
    Case { outputs: 32, ..Case::feeding(recipe, &[40, 360, 1, 1]) }
}

/// A prompt for each of some sequences, and two steps of them all.
fn with_prompts(recipe: Recipe, prompts: &[u32]) -> Case {
    let step = vec![1; prompts.len()];
    Case { batches: vec![prompts.to_vec(), step.clone(), step], outputs: 4, ..Case::new(recipe) }
}

/// The paths of the newer blocks that their families' cases leave out.
fn block_cases() -> Vec<(&'static str, Case)> {
    let windowed = |window| Recipe { layers: 1, heads: 1, head_size: 16, window, ..slim(Family::Gemma3) };
    let sinks = Recipe { layers: 1, window: 290, experts: 6, experts_used: 5, ..slim(Family::GptOss) };
    let latent = |heads| Recipe { layers: 1, heads, head_size: 32, ..slim(Family::DeepSeek2) };
    let delta_net = Recipe { layers: 1, ..slim(Family::Qwen35) };
    let gemma = Recipe { head_size: 32, ..slim(Family::Gemma4) };
    let unlike_gates = Recipe { width: 64, up_format: Format::Q8_0, head_size: 32, ..slim(Family::Qwen35Moe) };
    let spans = |recipe| Case { batches: vec![vec![2, 1, 35], vec![1, 3, 2], vec![1; 3]], ..Case::new(recipe) };
    vec![
        ("window-ring", Case::feeding(Recipe { width: 16, inner: 8, ..windowed(40) }, &[2048, 140, 1, 1])),
        ("window-splits", Case::feeding(sinks, &[330, 1, 1])),
        ("wide-sequences", with_prompts(Recipe { layers: 2, ..slim(Family::Qwen35) }, &[3, 1, 18])),
        ("latent-groups", with_prompts(latent(9), &[9, 1])),
        ("latent-depth", Case::feeding(latent(1), &[270, 1, 1])),
        ("delta-net-spans", spans(delta_net)),
        ("shared-caches", spans(gemma.clone())),
        ("tail-of-one", Case { outputs: 1, ..Case::feeding(gemma.clone(), &[9, 1]) }),
        (
            "tail-of-three",
            Case { outputs: 3, ..Case::feeding(Recipe { format: Format::Q8_0, ..gemma.clone() }, &[19, 1]) },
        ),
        ("experts-beside-dense", Case::new(Recipe { layers: 2, experts: 4, ..gemma })),
        ("shared-unlike-gates", Case::new(unlike_gates)),
        ("wide-post-norms", Case::feeding(Recipe { width: 6200, inner: 8, ..windowed(5) }, &[2, 1])),
    ]
}

fn shape_cases() -> Vec<(&'static str, Case)> {
    let llama = slim(Family::Llama);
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
        ("wide-rows", with_prompts(Recipe { width: 6200, inner: 8, head_size: 16, ..llama.clone() }, &[3])),
        ("wide-heads", with_prompts(Recipe { head_size: 256, ..slim(Family::Qwen3) }, &[37])),
        ("large-group", with_prompts(Recipe { heads: 10, head_size: 16, ..llama.clone() }, &[18])),
        ("long-prompt", with_prompts(Recipe { head_size: 128, ..llama.clone() }, &[290])),
        ("sequences", with_prompts(slim(Family::Qwen2), &[1, 1, 20, 1, 3])),
        (
            "many-experts",
            Case {
                outputs: 40,
                ..with_prompts(Recipe { experts: 43, experts_used: 5, ..slim(Family::Qwen3Moe) }, &[40])
            },
        ),
        ("large-vocabulary", Case { outputs: 1, top: 256, ..with_prompts(Recipe { vocabulary: 2100, ..llama }, &[2]) }),
    ]
}

/// Values, grids and offsets past the sizes at which narrow types give out.
fn extreme_cases() -> [(&'static str, Case); 4] {
    let outliers = |recipe| Case::new(Recipe { outlier: 300.0, vocabulary: 40, ..recipe });
    // A block for each of 256 × 257 picks of experts, whose unlike formats take a kernel of their own.
    let crowd = Recipe { width: 8, inner: 8, heads: 1, experts: 257, experts_used: 257, ..slim(Family::Qwen3Moe) };
    let crowd = Recipe { up_format: Format::BF16, ..crowd };
    // Each sequence's cache is 1 GiB, of which it touches a page.
    let far = with_prompts(Recipe { head_size: 256, ..slim(Family::Llama) }, &[1, 1, 3, 1, 3]);
    [
        ("outliers-F16", outliers(slim(Family::Llama))),
        ("outliers-Q4_K", outliers(Recipe::new(Family::Llama, Format::Q4_K))),
        ("grid-past-65535", Case { batches: vec![vec![128; 2]], outputs: 2, ..Case::new(crowd) }),
        ("offsets-past-4-GiB", Case { context: Some(1 << 20), ..far }),
    ]
}
