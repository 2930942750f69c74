//! The back end against the f32 reference, at the level that the tests are compiled for. Smoke runs cover the others.

use kiln_abi::guest::Open;
use kiln_abi::{Backend, Batch, ErrorKind, KernelUse, Options, Output, Span};
use kiln_cpu::Cpu;
use kiln_gguf::Format;
use kiln_model::check::Case;
use kiln_model::plan::WINDOW_REWIND;
use kiln_model::seeded::Recipe;
use kiln_model::{Engine, Family};

fn check(case: &Case) -> Vec<KernelUse> {
    let model = case.recipe.generate();
    let options = Options { threads: 3, ..case.options(&model, None) };
    let mut engine = Engine::<Cpu>::open(&options).unwrap();
    let verdict = case.run(&mut engine, &options).unwrap();
    assert!(verdict.passed(), "{verdict:?} for {case:?}");
    engine.kernels()
}

/// The logits of the last of 40 tokens.
fn last_logits(options: &Options) -> Vec<f32> {
    let tokens: Vec<_> = (100..140).collect();
    let batch = Batch { tokens: &tokens, spans: &[Span { sequence: 0, position: 0, length: 40, outputs: 1 }], top: 0 };
    match Engine::<Cpu>::open(options).unwrap().forward(&batch).unwrap() {
        Output::Logits(logits) => logits.to_vec(),
        Output::Top(_) => panic!("logits were asked for"),
    }
}

#[test]
fn every_format_agrees_and_runs_all_its_kernels() {
    for &format in Format::ALL {
        let kernels = check(&Case::thorough(Recipe::new(Family::Llama, format)));
        let names = [format.to_string(), format!("{format}_panel"), format!("{format}_fixed")];
        let ran: Vec<_> = kernels.iter().filter(|kernel| kernel.launches > 0).map(|kernel| &kernel.module).collect();
        assert!(!ran.is_empty());
        for KernelUse { module, name, launches } in &kernels {
            assert_eq!(*launches > 0, ran.contains(&module) && names.contains(name), "{module} {name}");
        }
    }
}

#[test]
fn every_family_agrees_on_ragged_shapes() {
    for recipe in Recipe::every_kind(Format::F32) {
        for (heads, kv_heads, head_size) in [(7, 1, 22), (3, 3, 80), (4, 2, recipe.head_size.max(256))] {
            let sizes = Recipe { width: 75, inner: 53, vocabulary: 301, experts: recipe.experts * 9 / 4, ..recipe };
            let recipe = Recipe { heads, kv_heads, head_size, layers: recipe.layers.max(2), ..sizes };
            check(&Case { batches: vec![vec![13, 1, 35], vec![1; 3], vec![2, 25]], ..Case::new(recipe) });
        }
    }
}

#[test]
fn every_family_agrees_when_quantised() {
    Recipe::every_kind(Format::Q8_0).for_each(|recipe| drop(check(&Case::feeding(recipe, &[30, 1, 1]))));
}

#[test]
fn the_counts_of_heads_and_experts_in_published_models_work() {
    for (family, heads, kv_heads, experts, experts_used) in [
        (Family::GptOss, 64, 8, 128, 4),
        (Family::DeepSeek2, 20, 1, 64, 4),
        (Family::Qwen3Next, 32, 16, 512, 10),
        (Family::Qwen35, 48, 16, 0, 0),
        (Family::Gemma4, 16, 2, 128, 8),
    ] {
        let recipe = Recipe { width: 32, inner: 16, layers: 2, ..Recipe::new(family, Format::F32) };
        check(&Case::new(Recipe { heads, kv_heads, experts, experts_used, ..recipe }));
    }
}

/// A window's ring still holds all that is needed after the longest step back that is allowed.
#[test]
fn a_rewound_window_gives_the_same_logits() {
    let recipe =
        Recipe { width: 32, inner: 16, head_size: 16, window: 256, ..Recipe::new(Family::Gemma3, Format::F32) };
    let (case, tokens) = (Case::feeding(recipe, &[4000]), (0..4000).map(|index| index * 7 % 300).collect::<Vec<_>>());
    let model = case.recipe.generate();
    let mut engine = Engine::<Cpu>::open(&case.options(&model, None)).unwrap();
    let mut feed = |position: u32, length: u32| {
        let spans = &[Span { sequence: 0, position, length, outputs: 1 }];
        let output = engine.forward(&Batch { tokens: &tokens[position as usize..][..length as usize], spans, top: 9 });
        format!("{:?}", output.unwrap())
    };
    feed(0, 3000);
    let first = feed(3000, 1);
    feed(3001, WINDOW_REWIND - 1);
    assert_eq!(feed(3000, 1), first);
}

/// Windows of less and more than a page, whose rings go round several times.
#[test]
fn windows_outlast_their_rings() {
    for (family, window) in [(Family::GptOss, 100), (Family::Gemma4, 300)] {
        let sizes =
            Recipe { width: 32, inner: 16, heads: 2, kv_heads: 1, head_size: 16, ..Recipe::new(family, Format::F32) };
        check(&Case::feeding(Recipe { window, ..sizes }, &[1900, 1, 1100, 70, 1]));
    }
}

/// Tokens that want no output skip the steps after the last that remembers them, whatever its kind.
#[test]
fn prompts_end_early_after_any_kind_of_memory() {
    for (family, layers) in [(Family::Qwen35, 3), (Family::DeepSeek2, 2), (Family::Gemma4, 4)] {
        let recipe = Recipe { layers, width: 32, inner: 16, head_size: 32, ..Recipe::new(family, Format::F32) };
        check(&Case { batches: vec![vec![600, 9], vec![1, 5]], outputs: 2, ..Case::new(recipe) });
    }
}

#[test]
fn formats_mix_within_a_step() {
    for family in [Family::Qwen2, Family::Qwen3Moe] {
        let recipe = Recipe { wide_format: Format::Q6_K, up_format: Format::Q5_0, ..Recipe::new(family, Format::Q4_K) };
        check(&Case {
            batches: vec![vec![29, 2], vec![1, 1]],
            ..Case::new(Recipe { layers: 2, vocabulary: 333, inner: 512, ..recipe })
        });
    }
}

#[test]
fn sequences_cross_pages_and_chunks() {
    let recipe = Recipe { width: 64, inner: 32, head_size: 16, layers: 2, ..Recipe::new(Family::Qwen3, Format::F16) };
    // Short spans are divided among tasks at the pages' edges, which their first tokens cannot see past.
    let batches = vec![vec![250, 700, 511], vec![9, 3, 1], vec![1; 3]];
    check(&Case { batches, outputs: 9, ..Case::new(recipe) });
}

#[test]
fn results_do_not_depend_on_the_threads() {
    let case = Case::feeding(Recipe { layers: 2, ..Recipe::new(Family::Qwen3Moe, Format::Q4_K) }, &[40]);
    let model = case.recipe.generate();
    let with = |threads| last_logits(&Options { threads, ..case.options(&model, None) });
    assert_eq!(with(1), with(5));
}

#[test]
fn a_cache_beyond_the_address_space_is_out_of_memory() {
    let case =
        Case::new(Recipe { heads: 32, kv_heads: 32, head_size: 256, ..Recipe::new(Family::Llama, Format::Q4_0) });
    let model = case.recipe.generate();
    let error = Engine::<Cpu>::open(&Options { context: 1 << 24, sequences: 1024, ..case.options(&model, None) }).err();
    assert_eq!(error.map(|error| error.kind), Some(ErrorKind::OutOfMemory));
}
