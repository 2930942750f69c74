//! Models that are too large for one card, on Pascal beside Ampere.

use std::thread;

use kiln_gguf::Format;
use kiln_model::Family;
use kiln_model::seeded::Recipe;
use serde_json::Value;

use crate::world::{World, assert_says};

const DRIVER: &str = "[driver]\ncuda = '13.0'\n";
/// Keys that follow one of these belong to that card.
const AMPERE: &str = "[[gpu]]\nname = 'Ampere'\ncompute = '8.6'\nmemory_mib = 64\n";
const PASCAL: &str = "[[gpu]]\nname = 'Pascal'\ncompute = '6.1'\nmemory_mib = 64\n";
const ON_AMPERE: &str = "cuda_v13/sm_86 on GPU 0";
const ON_PASCAL: &str = "cuda_v12/sm_61 on GPU 1";
/// With one thread, a prompt of the tests is long enough to be streamed.
const SMALL: &str = "--ctx 48 --threads 1";

fn layered(recipe: Recipe) -> Recipe {
    let experts = if recipe.experts > 0 { 6 } else { 0 };
    Recipe {
        layers: 6,
        width: 128,
        inner: 256,
        heads: 2,
        kv_heads: 1,
        head_size: 32,
        vocabulary: 300,
        experts,
        ..recipe
    }
}

fn world(machine: &str, family: Family) -> World {
    let world = World::new(&format!("{DRIVER}{machine}"));
    world.write_model(&layered(Recipe::new(family, Format::F16)));
    world
}

fn plan(world: &World, flags: &str) -> Value {
    let text = world.kiln(&format!("doctor model.gguf --json {flags}")).succeeded().text;
    serde_json::from_str::<Value>(&text).unwrap()["plan"].take()
}

/// The scratch of the whole model on the first card, and the rest that it takes there.
fn needs(world: &World, flags: &str) -> [f64; 2] {
    let card = &plan(world, &format!("{flags} --gpus 0 --require-gpu"))["devices"][0];
    let [scratch, weights, caches] =
        ["scratch", "weight", "cache"].map(|of| card[format!("{of}_bytes")].as_f64().unwrap());
    [scratch, weights + caches]
}

/// Flags that leave the cards room for these shares of the model, beside scratch and the reserve.
fn capped([scratch, model]: [f64; 2], shares: &[f64]) -> String {
    let caps: Vec<_> = shares.iter().map(|share| format!("{}K", (scratch + share * model) / 0.9 / 1024.0)).collect();
    format!("{SMALL} --gpus {} --gpu-memory {}", ["0", "0,1"][shares.len() - 1], caps.join(","))
}

fn check_family(recipe: Recipe) {
    let world = World::new(&format!("{DRIVER}{AMPERE}{PASCAL}"));
    let recipe = layered(recipe);
    world.write_model(&recipe);
    let needs = needs(&world, SMALL);
    let is_right = |shares: [f64; 2], mode: &str| world.right_logits_with(&(capped(needs, &shares) + mode));
    // This gemma4 shares its first caches with its last layers, so all of them stay on one card.
    let cards: &[&str] = if recipe.family == Family::Gemma4 { &[ON_AMPERE] } else { &[ON_PASCAL, ON_AMPERE] };
    if cards.len() == 2 {
        assert_says(&is_right([0.7, 0.6], " --require-gpu"), cards);
    }
    assert_says(&is_right([0.46, 0.45], ""), &[if recipe.experts > 0 { "experts" } else { "on the CPU" }]);
    let uses_all = |&share: &f64| {
        let notes = is_right([share, share], " --step");
        cards.iter().chain(&["on the CPU"]).all(|device| notes.contains(device))
    };
    assert!([0.3, 0.2, 0.12, 0.07, 0.04].iter().any(uses_all), "no plan for {} uses every device", recipe.family);
}

#[test]
#[ignore = "needs a dist"]
fn every_family_gives_the_reference_logits_when_split() {
    let recipes: Vec<_> = Recipe::every_kind(Format::F16).collect();
    thread::scope(|scope| {
        for half in recipes.chunks(recipes.len().div_ceil(2)) {
            scope.spawn(|| half.iter().cloned().for_each(check_family));
        }
    });
}

#[test]
#[ignore = "needs a dist"]
fn prefill_streams_networks_to_the_card() {
    let mut world = world(AMPERE, Family::Llama);
    let flags = capped(needs(&world, SMALL), &[0.8]);
    assert_says(&world.right_logits_with(&flags), &[ON_AMPERE, "feed-forward networks of 4 layers", "streams"]);
    world.set("KILN_SIM_TRACE", "1");
    let packs = |mode| {
        let trace = world.kiln(&format!("logits model.gguf --tokens 1,2,3,4 --out logits {flags}{mode}")).succeeded();
        trace.text.matches("pack_F16").count()
    };
    assert_eq!(
        packs("") - packs(" --step"),
        4 * 2,
        "each network is brought once for the prompt, and never for a step"
    );
}

#[test]
#[ignore = "needs a dist"]
fn losing_either_card_in_mid_answer_loses_no_text() {
    let healthy = world(&format!("{AMPERE}{PASCAL}"), Family::Llama);
    let answer = "run model.gguf hi --raw -n 30 --temp 1 --seed 1";
    let command = format!("{answer} {}", capped(needs(&healthy, SMALL), &[0.7, 0.6]));
    let whole = healthy.kiln(&format!("{answer} --variant cpu/x86-64-v3")).succeeded().text;
    let fault = |kind| format!("fault = '{kind}'\nfault_after_launches = 250\n");
    for (machine, lost, kept) in [
        (format!("{AMPERE}{PASCAL}{}", fault("crash")), "GPU 1 (Pascal): its worker crashed", ON_AMPERE),
        (format!("{AMPERE}{PASCAL}{}", fault("nan")), "GPU 1 (Pascal): its logits are NaN", ON_AMPERE),
        (format!("{AMPERE}{PASCAL}{}", fault("hang")), "GPU 1 (Pascal) is not used: it hung", ON_AMPERE),
        (format!("{AMPERE}{}{PASCAL}", fault("hang")), "GPU 0 (Ampere) is not used: it hung", ON_PASCAL),
    ] {
        let outcome = world(&machine, Family::Llama).set("KILN_TIMEOUT", "8").kiln(&command).succeeded();
        assert_says(&outcome.notes, &[ON_PASCAL, ON_AMPERE, lost, kept, "on the CPU"]);
        assert_eq!(outcome.notes.matches("[after 0] using").count(), 1, "{outcome:#?}");
        assert_eq!(outcome.text, whole, "{lost}");
    }
}

#[test]
#[ignore = "needs a dist"]
fn the_estimate_is_what_is_allocated_and_a_failed_allocation_is_planned_around() {
    let mut world = world(AMPERE, Family::Qwen3Moe);
    let flags = "--ctx 8192";
    let card = plan(&world, flags)["devices"][0].take();
    assert!(
        card["budget_bytes"].as_f64().unwrap() > 0.899 * f64::from(64 << 20),
        "the self-test leaves a little in use"
    );
    let estimate: f64 =
        ["weight", "cache", "scratch"].map(|of| card[format!("{of}_bytes")].as_f64().unwrap()).iter().sum();
    let mut replans = |share: f64| {
        world.become_machine(&format!("{DRIVER}{AMPERE}allocatable_bytes = {}", (share * estimate) as u64));
        world.right_logits_with(flags).contains("planning again with less")
    };
    assert_eq!([replans(1.0), replans(0.99)], [false, true]);
}

#[test]
#[ignore = "needs a dist"]
fn experts_that_cannot_be_pinned_go_to_the_cpu() {
    let mut world = world(AMPERE, Family::Qwen3Moe);
    let flags = capped(needs(&world, SMALL), &[0.7]);
    world.become_machine(&format!("{DRIVER}{AMPERE}pinnable_bytes = 1_000_000"));
    assert_says(&world.right_logits_with(&flags), &["cannot pin", "planning again", ON_AMPERE, "CPU for the experts"]);
}

#[test]
#[ignore = "needs a dist"]
fn a_model_that_fits_nowhere_is_refused_with_what_would_fit() {
    let world = world(AMPERE, Family::Llama);
    let run = |flags: &str| world.kiln(&format!("run model.gguf hi --raw -n 1 --gpu-memory 1M {flags}"));
    let notes = run("--cpu-memory 1M").failed().notes;
    assert_says(&notes, &["does not fit", "MiB for weights", "0.9 MiB on GPU 0", "1.0 MiB of host memory", "up to"]);
    let notes = run("--cpu-memory 6M --ctx 8192").failed().notes;
    let fitting = notes.split_once("Fix: pass ").unwrap().1.split_once(',').unwrap().0;
    run(&format!("--cpu-memory 6M {fitting}")).succeeded();
    assert_says(&run("--require-gpu").failed().notes, &["does not fit", "--require-gpu rules out"]);

    let report = world.kiln("doctor model.gguf --gpu-memory 1M --cpu-memory 1M").succeeded().text;
    assert_says(&report, &["Problem  the model does not fit", "Fix "]);
}

#[test]
#[ignore = "needs a dist"]
fn the_user_chooses_the_cards() {
    let world = world(&format!("{AMPERE}{PASCAL}"), Family::Llama);
    assert_says(&world.right_logits_with("--gpus 1,0"), &[&format!("using {ON_PASCAL} (Pascal), context 8192")]);
    for (flags, cause) in
        [("--gpus 2", "last is GPU 1"), ("--gpus 0,0", "twice"), ("--gpus 1 --gpu-memory 1G,2G", "2 sizes")]
    {
        assert_says(&world.kiln(&format!("run model.gguf hi {flags}")).failed().notes, &[cause]);
    }
}
