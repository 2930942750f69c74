//! The cases: each family, each format, and the shapes that take kernels down their rarer paths.
//!
//! A simulated GPU runs all of them for every variant, so each is as small as its purpose allows.

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::check::Case;
use kiln_model::seeded::Recipe;

/// Every case for a GPU or for a CPU, with its name.
pub fn suite(on_gpu: bool) -> Vec<(String, Case)> {
    let mut all = Vec::new();
    all.extend(Family::ALL.iter().map(|&family| (format!("family/{family}"), family_case(family))));
    all.extend(Format::ALL.iter().map(|&format| (format!("format/{format}"), format_case(format))));
    for &format in Format::ALL {
        all.extend(matvec_cases(format).map(|(name, case)| (format!("matvec/{name}-{format}"), case)));
    }
    for size in [64, 128, 256, 512] {
        all.extend(head_cases(size).map(|(name, case)| (format!("heads/{name}-{size}"), case)));
    }
    for (group, cases) in [("block", block_cases()), ("shape", shape_cases()), ("extreme", extreme_cases())] {
        all.extend(cases.into_iter().map(|(name, case)| (format!("{group}/{name}"), case)));
    }
    if on_gpu {
        all.extend(Format::ALL.iter().map(|&format| (format!("format/256-{format}"), largest_block_case(format))));
        all.extend(paged_cases().map(|(name, case)| (format!("paged/{name}"), case)));
        all.push(("extreme/weights-past-4-GiB".into(), far_weights_case()));
    }
    all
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

/// A matmul is unrolled over its tokens, so each size of block is run full and nearly empty, and nearly every token's
/// logits are compared.
///
/// gpt-oss has biases and the fullest activation, and with a lone expert its blocks fill as dense ones do. Rows are
/// ragged, and the columns are as few as fill the longest pipeline of slices.
fn format_case(format: Format) -> Case {
    let sizes = Recipe { width: eight_slices(format), inner: 20, heads: 3, head_size: 56, ..slim(Family::GptOss) };
    let recipe = Recipe { layers: 1, experts: 2, experts_used: 1, lone_expert: true, ..stored_as(format, sizes) };
    let batches = vec![vec![66, 64], vec![60, 5], vec![64], vec![17], vec![16], vec![2], vec![1]];
    Case { batches, outputs: 64, sequences: 128, ..Case::new(Recipe { vocabulary: 40, ..recipe }) }
}

/// Hopper's largest block holds more tokens than one pass has rows of logits. But each of its instructions serves
/// every other token of eight, so half of each eight are compared.
fn largest_block_case(format: Format) -> Case {
    let case = format_case(format);
    let recipe = Recipe { width: format.block_values().max(32), heads: 1, head_size: 16, ..case.recipe.clone() };
    Case { recipe, batches: vec![vec![8; 32], vec![1]], outputs: 4, ..case }
}

fn eight_slices(format: Format) -> usize {
    449usize.next_multiple_of(format.block_values())
}

fn stored_as(format: Format, recipe: Recipe) -> Recipe {
    Recipe { format, wide_format: format, up_format: format, ..recipe }
}

/// Every format's matvec has its own copy of the routing, of the sum over experts, of the walk through a stack of
/// heads, and of the loops that are unrolled for long rows.
fn matvec_cases(format: Format) -> [(&'static str, Case); 4] {
    let small = |family| Recipe { layers: 1, heads: 1, head_size: 16, ..slim(family) };
    let summed = Recipe { width: 24, inner: 256, experts: 7, experts_used: 6, ..small(Family::GptOss) };
    let latent = Recipe { width: 256, inner: 24, heads: 2, head_size: 256, experts: 11, ..small(Family::DeepSeek2) };
    let long = Recipe { format, width: 16, inner: 8, heads: 25, head_size: 512, ..small(Family::Qwen2) };
    [
        ("experts", Case::feeding(Recipe { wide_format: format, ..summed }, &[3, 1, 1])),
        ("latent", Case::feeding(stored_as(format, latent), &[9, 1, 1, 1])),
        ("long", Case::feeding(long, &[1])),
        ("wide", Case::feeding(Recipe { format, width: 2304, inner: 8, ..small(Family::Qwen3) }, &[1])),
    ]
}

/// Attention has its own kernels for each size of head.
fn head_cases(size: usize) -> [(&'static str, Case); 5] {
    let heads = |family| Recipe { layers: 1, head_size: size, inner: 8, ..slim(family) };
    // Long caches are split among blocks, whose merging depends on how many there are, and how many heads.
    let positions = (48 << 10) / size.max(128) as u32;
    let deep = Recipe { heads: 4, kv_heads: 2, ..heads(Family::Qwen3) };
    let group = Recipe { heads: 7, window: 1000, experts: 2, ..heads(Family::GptOss) };
    // So wide that the projections come in parts.
    let window = Recipe { width: 1024, heads: 1, window: 21, rotated: Some(12), ..group.clone() };
    let ragged = Recipe { heads: 9, head_size: size / 2 + 6, rotated: Some(size / 2), ..heads(Family::Llama) };
    // Each sequence's cache is 1 GiB, of which it touches a page.
    let far = with_prompts(Recipe { heads: 2, kv_heads: 2, ..heads(Family::Qwen2) }, &[1, 1, 3, 1, 3]);
    [
        ("deep", after_prompt(deep, positions * 3 / 4 + 40)),
        ("deep-group", after_prompt(group, positions + 40)),
        ("window", Case { batches: vec![vec![37, 1, 3], vec![1; 9], vec![1; 3]], outputs: 4, ..Case::new(window) }),
        ("ragged", with_prompts(ragged, &[18])),
        ("past-4-GiB", Case { context: Some((1 << 27) / size as u32), ..far }),
    ]
}

/// Steps after a long prompt: one beside a prompt too long for a chain, and one alone.
fn after_prompt(recipe: Recipe, length: u32) -> Case {
    Case { batches: vec![vec![length], vec![1, 9], vec![1]], ..Case::new(recipe) }
}

/// A prompt for each of some sequences, and two steps of them all.
fn with_prompts(recipe: Recipe, prompts: &[u32]) -> Case {
    let step = vec![1; prompts.len()];
    Case { batches: vec![prompts.to_vec(), step.clone(), step], outputs: 4, ..Case::new(recipe) }
}

/// The paths of the newer blocks that their families' cases leave out.
fn block_cases() -> Vec<(&'static str, Case)> {
    let ring = Recipe { layers: 1, width: 16, inner: 8, heads: 1, head_size: 16, window: 40, ..slim(Family::Gemma3) };
    let sinks = Recipe { layers: 1, window: 290, experts: 6, experts_used: 5, ..slim(Family::GptOss) };
    let latent = |heads| Recipe { layers: 1, heads, head_size: 32, experts: 0, ..slim(Family::DeepSeek2) };
    let delta_net = Recipe { layers: 1, ..slim(Family::Qwen35) };
    let gemma = Recipe { head_size: 32, ..slim(Family::Gemma4) };
    let wide = Recipe { layers: 1, width: 6200, inner: 8, heads: 1, experts: 2, ..gemma.clone() };
    let unlike_gates = Recipe { width: 64, up_format: Format::Q8_0, head_size: 32, ..slim(Family::Qwen35Moe) };
    let spans = |recipe| Case { batches: vec![vec![2, 1, 35], vec![1, 3, 2], vec![1; 3]], ..Case::new(recipe) };
    let forked = |recipe| Case { batches: vec![vec![18, 1], vec![1]], outputs: 1, ..Case::new(recipe) };
    vec![
        ("window-ring", Case::feeding(ring, &[2048, 140, 1, 1])),
        ("fork-states", forked(Recipe { kv_heads: 2, head_size: 32, ..slim(Family::Qwen35) })),
        ("fork-latents", forked(latent(1))),
        ("window-splits", Case::feeding(sinks, &[330, 1, 1])),
        ("wide-sequences", with_prompts(Recipe { layers: 2, ..slim(Family::Qwen35) }, &[3, 1, 18])),
        ("latent-groups", with_prompts(latent(9), &[9, 1])),
        ("latent-depth", Case::feeding(latent(1), &[270, 1, 1])),
        ("latent-deep-group", Case::feeding(Recipe { head_size: 512, ..latent(7) }, &[120, 1, 1])),
        ("delta-net-spans", spans(delta_net)),
        ("shared-caches", spans(Recipe { head_size: 128, ..gemma.clone() })),
        ("tail-of-one", Case { outputs: 1, ..Case::feeding(gemma.clone(), &[9, 1]) }),
        (
            "tail-of-three",
            Case { outputs: 3, ..Case::feeding(Recipe { format: Format::Q8_0, ..gemma.clone() }, &[19, 1]) },
        ),
        ("experts-beside-dense", Case::new(Recipe { layers: 2, experts: 4, ..gemma })),
        (
            "sigmoid-crowd",
            Case::feeding(Recipe { width: 16, inner: 8, experts: 500, experts_used: 40, ..latent(1) }, &[9, 1]),
        ),
        ("shared-unlike-gates", Case::new(unlike_gates)),
        ("wide-post-norms", Case::feeding(wide, &[9, 1])),
    ]
}

/// Experts in host memory: in several rounds and in one, with each kind of router, with biases and unlike gates.
fn paged_cases() -> [(&'static str, Case); 4] {
    let paged = |recipe, slots| {
        let case = Case::feeding(Recipe { experts: 7, head_size: 32, ..recipe }, &[9, 1, 1, 2, 1, 1]);
        Case { expert_slots: Some(slots), ..case }
    };
    [
        ("biases", paged(Recipe { layers: 1, ..slim(Family::GptOss) }, 3)),
        ("sigmoids", paged(slim(Family::DeepSeek2), 4)),
        ("scales", paged(Recipe { layers: 2, ..slim(Family::Gemma4) }, 2)),
        ("unlike-gates", paged(Recipe { width: 64, up_format: Format::Q8_0, ..slim(Family::Qwen3Moe) }, 3)),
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
        ("wide-rows", with_prompts(Recipe { width: 6200, inner: 8, head_size: 16, ..llama.clone() }, &[9])),
        ("sequences", with_prompts(slim(Family::Qwen2), &[1, 1, 20, 1, 3])),
        ("many-sequences", with_prompts(llama.clone(), &[1; 128])),
        (
            "many-experts",
            Case {
                outputs: 40,
                ..with_prompts(Recipe { experts: 43, experts_used: 5, ..slim(Family::Qwen3Moe) }, &[40])
            },
        ),
        ("large-vocabulary", Case { top: 256, ..Case::feeding(Recipe { vocabulary: 4200, ..llama.clone() }, &[2, 1]) }),
        ("many-candidates", Case { top: 256, ..Case::feeding(Recipe { vocabulary: 4200, ..llama }, &[9]) }),
    ]
}

/// Values, grids and offsets past the sizes at which narrow types give out.
fn extreme_cases() -> Vec<(&'static str, Case)> {
    let outliers = |recipe| Case::new(Recipe { outlier: 300.0, vocabulary: 40, ..recipe });
    // A block for each of 256 × 257 picks of experts, whose unlike formats take a kernel of their own.
    let crowd = Recipe { width: 8, inner: 8, heads: 1, experts: 257, experts_used: 257, ..slim(Family::Qwen3Moe) };
    let crowd = Recipe { up_format: Format::BF16, ..crowd };
    vec![
        ("outliers-F16", outliers(slim(Family::Llama))),
        ("outliers-Q4_K", outliers(Recipe::new(Family::Llama, Format::Q4_K))),
        ("grid-past-65535", Case { batches: vec![vec![128; 2], vec![1]], outputs: 2, ..Case::new(crowd) }),
    ]
}

/// A GPU pads each row to 512 bytes, which puts the last expert's gates more than 4 GiB behind the first's.
fn far_weights_case() -> Case {
    let recipe = Recipe { width: 4, inner: 8224, experts: 512, experts_used: 1, ..slim(Family::Qwen3Moe) };
    Case::feeding(Recipe { lone_expert: true, ..recipe }, &[2, 1])
}
