//! Feed-forward steps: one network, or a mixture of them.

use kiln_abi::Candidate;
use kiln_model::plan::{Experts, FeedForward, Mlp};
use kiln_model::select_top;

use crate::Workspace;
use crate::kernels::Floats;
use crate::multiplier::{Input, Multiplier, Outputs, Route};

/// An expert that a token chose.
#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its place among the inputs of the experts.
    input: usize,
}

pub fn dense(step: &FeedForward, Workspace { multiplier, residual, outputs }: &mut Workspace) {
    let input = |token, row: &mut [Floats]| residual.normalized(&step.norm, token, row);
    let change = network(&step.mlp, &Route::direct(residual.tokens()), &input, multiplier, outputs);
    residual.add(change, |token| [(token, 1.0)], &mut multiplier.threads);
}

pub fn mixture(step: &Experts, Workspace { multiplier, residual, outputs }: &mut Workspace) {
    let normalized = |token, row: &mut [Floats]| residual.normalized(&step.norm, token, row);
    let scores = &mut outputs[0];
    multiplier.multiply([&step.router], &Route::direct(residual.tokens()), &normalized, [scores]);
    let mut choices = vec![Choice::default(); residual.tokens() * step.used];
    multiplier.threads.for_each(choices.chunks_mut(step.used).enumerate(), |(token, choices), _| {
        choose(scores.row(*token).flat_map(|scores| *scores.lanes()).take(step.router.rows()), choices);
    });

    // Inputs are sorted by expert, so that each expert's weights are read once.
    let mut order: Vec<_> = (0..choices.len()).collect();
    order.sort_by_key(|&index| choices[index].expert);
    let mut routes: Vec<Route> = Vec::new();
    for (input, &index) in order.iter().enumerate() {
        choices[index].input = input;
        match routes.last_mut() {
            Some(route) if route.matrix == choices[index].expert => route.inputs.end += 1,
            _ => routes.push(Route { matrix: choices[index].expert, inputs: input..input + 1 }),
        }
    }
    let input = |input: usize, row: &mut [Floats]| normalized(order[input] / step.used, row);
    let changes = network(&step.mlp, &routes, &input, multiplier, outputs);
    let terms = |token| choices[token * step.used..][..step.used].iter().map(|choice| (choice.input, choice.weight));
    residual.add(changes, terms, &mut multiplier.threads);
}

/// Fills `choices` with the experts of the highest scores, weighed by a softmax over those.
fn choose(scores: impl Iterator<Item = f32>, choices: &mut [Choice]) {
    let best = select_top((0..).zip(scores).map(|(token, logit)| Candidate { token, logit }), choices.len());
    let power = |expert: &Candidate| (expert.logit - best[0].logit).exp();
    let total: f32 = best.iter().map(power).sum();
    for (choice, expert) in choices.iter_mut().zip(&best) {
        (choice.expert, choice.weight) = (expert.token as usize, power(expert) / total);
    }
}

fn network<'a>(
    mlp: &Mlp,
    routes: &[Route],
    input: Input,
    multiplier: &mut Multiplier,
    [inner, result, _]: &'a mut [Outputs; 3],
) -> &'a Outputs {
    multiplier.multiply_gated([&mlp.gate, &mlp.up], routes, input, inner);
    multiplier.multiply([&mlp.down], routes, &|input, row| inner.copy_row(input, row), [result]);
    result
}
