//! Blocks that work on each token alone: one network, a mixture of them, and the inputs of single layers.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use kiln_model::plan::{Activation, Experts, FeedForward, LayerInput, LayerInputs, Mlp, sigmoid};

use super::{Pass, Workspace};
use crate::first_of;
use crate::kernels::{Floats, elementwise};
use crate::multiplier::{Input, Multiplier, Outputs, Route};
use crate::residual::{Residual, normalize};

/// An expert that a token chose.
#[derive(Clone, Copy, Default)]
struct Choice {
    expert: usize,
    weight: f32,
    /// Its place among the inputs of the experts.
    input: usize,
}

impl Pass<'_> {
    pub(super) fn feed_forward(self, block: &FeedForward) {
        let Workspace { multiplier, residual, outputs: [inner, result, ..], .. } = self.workspace;
        let input = |token, row: &mut [Floats]| residual.normalized(&block.norm, token, row);
        network(&block.mlp, &Route::direct(residual.tokens()), &input, multiplier, [inner, result]);
        residual.add(self.post, &mut multiplier.threads, |token, row| result.copy_row(token, row));
    }

    pub(super) fn experts(self, block: &Experts) {
        let Workspace { multiplier, residual, outputs: [scores, gates, inner, results, own_results, _], .. } =
            self.workspace;
        let used = block.router.used;
        let mut choices = choose(block, residual, multiplier, [scores, gates]);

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
        let input = |input: usize, row: &mut [Floats]| residual.normalized(&block.norm, order[input] / used, row);
        network(&block.mlp, &routes, &input, multiplier, [inner, results]);
        if let Some(shared) = &block.shared {
            let input = |token, row: &mut [Floats]| residual.normalized(&shared.norm, token, row);
            network(&shared.mlp, &Route::direct(residual.tokens()), &input, multiplier, [inner, own_results]);
        }

        residual.add(self.post, &mut multiplier.threads, |token, sum| {
            for choice in &choices[token * used..][..used] {
                elementwise::add_scaled(sum, choice.weight, results.row(choice.input));
            }
            if let Some(shared) = &block.shared {
                let mut own: Vec<_> = own_results.row(token).collect();
                if let Some([sum_norm, own_norm]) = &shared.post_norms {
                    normalize(sum_norm, sum);
                    normalize(own_norm, &mut own);
                }
                let weight = if shared.gate.is_some() { sigmoid(gates.value(token, 0)) } else { 1.0 };
                elementwise::add_scaled(sum, weight, own.into_iter());
            }
        });
    }

    pub(super) fn layer_input(self, block: &LayerInput) {
        let Workspace { multiplier, residual, layer_inputs, outputs: [gates, result, ..], .. } = self.workspace;
        let (routes, size) = (&Route::direct(residual.tokens()), block.gate.rows());
        multiplier.multiply([&block.gate], routes, &|token, row| row.copy_from_slice(residual.row(token)), [gates]);
        let input = |token, row: &mut [Floats]| {
            let mut part = vec![Floats::zeroed(); row.len()];
            let values: &[f32] = &cast_slice(layer_inputs.row(token))[block.part * size..][..size];
            cast_slice_mut(&mut part)[..size].copy_from_slice(values);
            gates.copy_row(token, row);
            elementwise::activate(Activation::GELU, row, &part);
        };
        multiplier.multiply([&block.down], routes, &input, [result]);
        residual.add(self.post, &mut multiplier.threads, |token, row| result.copy_row(token, row));
    }
}

impl Workspace {
    /// Adds the projection of the residual stream to the rows of the table.
    pub(super) fn project_layer_inputs(&mut self, LayerInputs { projection, norm, .. }: &LayerInputs) {
        let Self { multiplier, residual, layer_inputs, outputs: [parts, ..], .. } = self;
        let input = |token, row: &mut [Floats]| row.copy_from_slice(residual.row(token));
        multiplier.multiply([projection], &Route::direct(residual.tokens()), &input, [parts]);
        layer_inputs.add(None, &mut multiplier.threads, |token, row| {
            parts.copy_row(token, row);
            for part in cast_slice_mut(row)[..projection.rows()].chunks_mut(norm.weight.len()) {
                elementwise::normalize(part, &norm.weight, norm.epsilon);
            }
        });
    }
}

/// Each token's experts. Leaves the shared expert's gate, if it has one, in `gates`.
fn choose(
    block: &Experts,
    residual: &Residual,
    multiplier: &mut Multiplier,
    [scores, gates]: [&mut Outputs; 2],
) -> Vec<Choice> {
    let (router, routes) = (&block.router, &Route::direct(residual.tokens()));
    let input = &|token, row: &mut [Floats]| residual.normalized(&router.norm, token, row);
    match block.shared.as_ref().and_then(|shared| shared.gate.as_ref()) {
        Some(gate) => multiplier.multiply([&router.scores, gate], routes, input, [scores, gates]),
        None => multiplier.multiply([&router.scores], routes, input, [scores]),
    }
    let mut choices = vec![Choice::default(); residual.tokens() * router.used];
    multiplier.threads.for_each(choices.chunks_mut(router.used).enumerate(), |(token, choices), scratch| {
        let row = first_of(&mut scratch.values, router.scores.rows());
        scores.copy_part(*token, 0, row);
        for (choice, chosen) in choices.iter_mut().zip(router.choose(row)) {
            (choice.expert, choice.weight) = chosen;
        }
    });
    choices
}

fn network(mlp: &Mlp, routes: &[Route], input: Input, multiplier: &mut Multiplier, [inner, result]: [&mut Outputs; 2]) {
    multiplier.multiply_gated(mlp, routes, input, inner);
    multiplier.multiply([&mlp.down], routes, &|input, row| inner.copy_row(input, row), [result]);
}
