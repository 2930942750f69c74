//! A back end that left out a tensor or a feature of a seeded model would fail its check.

use kiln_abi::{Options, Source, Span};
use kiln_gguf::{Format, Gguf};

use super::Recipe;
use crate::check::{HALF_TOLERANCE, error};
use crate::plan::{Activation, Block, Keys, Pairing, Scoring, Step};
use crate::reference::Reference;
use crate::{Chunk, Executor, Load, Plan, Rows};

/// The least error that counts as showing.
const SHOWS: f64 = 10.0 * HALF_TOLERANCE;

/// Sized as in the smoke suite.
fn recipes() -> impl Iterator<Item = Recipe> {
    Recipe::every_kind(Format::F32).map(|recipe| Recipe { width: 48, inner: 40, vocabulary: 50, ..recipe })
}

fn logits(model: &[u8], change: impl FnOnce(&mut Plan)) -> Vec<f32> {
    let gguf = Gguf::from_bytes(model.to_vec()).unwrap();
    let mut plan = Plan::read(&gguf).unwrap();
    change(&mut plan);
    let steps = plan.outline().steps;
    let options = Options {
        model: Source::Memory(model),
        context: 12,
        sequences: 1,
        threads: 1,
        gpu: None,
        share: Default::default(),
    };
    let (mut reference, mut rows) = (Reference::load(gguf, plan, &options).unwrap(), Rows::default());
    for position in 0..options.context {
        let spans = vec![Span { sequence: 0, position, length: 1, outputs: 1 }];
        reference
            .run(
                &Chunk { tokens: vec![position * 4], spans, outputs: vec![0], steps: 0..steps, stream: Vec::new() },
                &mut rows,
            )
            .unwrap();
    }
    rows.logits
}

#[test]
fn every_tensor_shows() {
    for recipe in recipes() {
        let model = recipe.generate();
        let (gguf, expected) = (Gguf::from_bytes(model.clone()).unwrap(), logits(&model, |_| {}));
        // The last norm undoes the last scale.
        let undone = format!("blk.{}.layer_output_scale.weight", recipe.layers - 1);
        for tensor in gguf.tensors().filter(|tensor| tensor.name != undone) {
            let (values, mut changed) = (gguf.decode(tensor).unwrap(), model.clone());
            let bytes: &[u8] = bytemuck::cast_slice(&values);
            let start = (0..).step_by(32).find(|&at| model[at..].starts_with(bytes)).unwrap();
            let neutral = if tensor.name.ends_with(".bias") { 0f32 } else { 1.0 };
            changed[start..][..bytes.len()].as_chunks_mut().0.fill(neutral.to_le_bytes());
            let error = error(&logits(&changed, |_| {}), &expected);
            assert!(error > SHOWS, "{}'s {} makes a difference of only {error:.0e}", recipe.family, tensor.name);
        }
    }
}

/// Each way to get a step wrong that leaving out a tensor does not cover.
fn mistakes(step: &Step) -> Vec<(&'static str, Step)> {
    let mut all = Vec::new();
    macro_rules! mistake {
        ($name:literal, $kind:ident($block:ident) $(if $applies:expr)? => $change:expr) => {
            let mut wrong = step.clone();
            if let Block::$kind($block) = &mut wrong.block $(&& $applies)? {
                $change;
                all.push(($name, wrong));
            }
        };
    }
    mistake!("window", Attention(block) if block.window.is_some() => block.window = block.window.map(|size| size + 1));
    mistake!("gate", Attention(block) if block.gate.is_some() => block.gate = None);
    mistake!("magnitude", Attention(block) if block.rope.magnitude != 1.0 => block.rope.magnitude = 1.0);
    mistake!("value norm", Attention(block) if block.own_keys().is_some_and(|own| own.value_norm.is_some()) => {
        if let Keys::Own(own) = &mut block.keys {
            own.value_norm = None;
        }
    });
    mistake!("pairing", LatentAttention(block) => block.rope.pairing = Pairing::Halves);
    mistake!("key heads", DeltaNet(block) => block.neighbours = 3 - block.neighbours);
    mistake!("GELU", FeedForward(block) if block.mlp.activation == Activation::GELU => {
        block.mlp.activation = Activation::SILU
    });
    mistake!("clamp", Experts(block) if block.mlp.activation.limit.is_finite() => block.mlp.activation.limit = f32::MAX);
    mistake!("scales", Experts(block) if block.router.scales.is_some() => block.router.scales = None);
    mistake!("sigmoid", Experts(block) if matches!(block.router.scoring, Scoring::Sigmoid { .. }) => {
        block.router.scoring = Scoring::Softmax
    });
    mistake!("router's norm", Experts(block) if block.router.norm != block.norm => block.router.norm = block.norm.clone());
    mistake!("part", LayerInput(block) => block.part ^= 1);
    all
}

#[test]
fn every_feature_shows() {
    let mut tried = std::collections::HashSet::new();
    for recipe in recipes() {
        let (model, mut steps) = (recipe.generate(), Vec::new());
        let expected = logits(&model, |plan| steps = plan.steps.clone());
        for (index, step) in steps.iter().enumerate() {
            for (name, wrong) in mistakes(step) {
                let error = error(&logits(&model, |plan| plan.steps[index] = wrong), &expected);
                assert!(
                    error > SHOWS,
                    "{}'s {name} in step {index} makes a difference of only {error:.0e}",
                    recipe.family
                );
                tried.insert(name);
            }
        }
    }
    assert_eq!(tried.len(), 12, "{tried:?}");
}
