//! Faults in the middle of an answer, and what is remembered of the self-test.

use std::fs;

use kiln_gguf::{Format, Gguf};
use kiln_model::Family;
use kiln_model::seeded::Recipe;

use crate::world::{BLACKWELL, World, assert_says};

/// Sampled, so that a lost or repeated token cannot hide in a run of equal ones.
const ANSWER: &str = "run model.gguf hi --raw -n 40 --temp 1 --seed 1";
/// More launches than the self-test and the prompt take, and fewer than the answer does.
const MID_ANSWER: &str = "fault_after_launches = 150";

#[test]
#[ignore = "needs a dist"]
fn a_fault_in_mid_answer_loses_and_repeats_nothing() {
    let whole = World::new(BLACKWELL).kiln(ANSWER).succeeded().text;
    for (fault, cause, next) in [
        ("illegal-instruction", "is rejected", "using cuda_v12/sm_120"),
        ("nan", "NaN", "using cuda_v12/sm_120"),
        ("crash", "crashed", "using cuda_v12/sm_120"),
        ("hang", "hung", "using cpu/"),
    ] {
        let mut world = World::new(&format!("{BLACKWELL}fault = '{fault}'\nfault_toolkit = 'cuda_v13'\n{MID_ANSWER}"));
        let outcome = world.set("KILN_TIMEOUT", "8").kiln(ANSWER).succeeded();
        assert_says(&outcome.notes, &["using cuda_v13/sm_120", cause, "Fix: ", next]);
        assert!(!outcome.notes.contains(&format!("[after 0] {next}")), "{outcome:#?}");
        assert_eq!(outcome.text, whole, "{fault}");
        assert_eq!(world.passes(), 2, "the passes of cuda_v13 are forgotten, and its successor's kept");
    }
}

#[test]
#[ignore = "needs a dist"]
fn restarts_on_gpus_are_bounded() {
    let world = World::new(&format!("{}fault = 'nan'\n{MID_ANSWER}", BLACKWELL.replace("12.0", "8.9")));
    let notes = world.kiln(&ANSWER.replace("-n 40", "-n 200")).succeeded().notes;
    assert_says(&notes, &["using cuda_v12/sm_86", "after 4 faults", "using cpu/"]);
}

#[test]
#[ignore = "needs a dist"]
fn passes_are_remembered_and_failures_are_not() {
    let mut world = World::new(&format!("{BLACKWELL}fault = 'wrong-result'\nfault_toolkit = 'cuda_v13'"));
    assert_says(&world.right_logits(), &["cuda_v13/sm_120 is rejected", "wrong numbers", "using cuda_v12/sm_120"]);
    world.become_machine(BLACKWELL);
    assert_says(&world.right_logits(), &["using cuda_v13/sm_120"]);

    // The pass is remembered, so the fault shows only after the pick. Then the pass is forgotten.
    world.become_machine(&format!("{BLACKWELL}fault = 'nan'\nfault_toolkit = 'cuda_v13'"));
    assert_says(&world.right_logits(), &["using cuda_v13/sm_120", "NaN", "using cuda_v12/sm_120"]);
    assert_says(&world.right_logits(), &["self-test", "using cuda_v12/sm_120"]);
}

#[test]
#[ignore = "needs a dist"]
fn a_new_format_is_tested_when_it_comes_and_an_unwritable_home_does_no_harm() {
    let mut world = World::new(BLACKWELL);
    world.right_logits();
    world.write_model(&Recipe { wide_format: Format::Q6_K, ..Recipe::new(Family::Llama, Format::F16) });
    world.kiln("run model.gguf hi --raw -n 1").succeeded();
    assert!(world.passes() > 2);

    world.set("KILN_HOME", world.path("model.gguf/home"));
    assert_says(&world.kiln("run model.gguf hi --raw -n 1").succeeded().notes, &["using cuda_v13/sm_120"]);
}

#[test]
#[ignore = "needs a dist"]
fn a_bad_model_is_not_held_against_any_variant() {
    let world = World::new(BLACKWELL);
    let mut model = fs::read(world.path("model.gguf")).unwrap();
    fs::write(world.path("model.gguf"), &model[..model.len() / 2]).unwrap();
    assert_eq!(world.kiln("logits model.gguf --tokens 1 --out logits").failed().notes.lines().count(), 1);

    let last = Gguf::from_bytes(model.clone()).unwrap().tensor("blk.0.ffn_down.weight").unwrap().bytes();
    model.iter_mut().rev().take(last).for_each(|byte| *byte = 0xff);
    fs::write(world.path("model.gguf"), model).unwrap();
    assert_says(&world.kiln("logits model.gguf --tokens 1 --out logits").failed().notes, &["model.gguf is damaged"]);
}
