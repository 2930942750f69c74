//! Feed-forward networks, mixtures of them, and the inputs of single layers.

use super::Weights;
use super::math::{add_scaled, normalize};
use crate::plan::{Activation, Experts, LayerInput, LayerInputs, Mlp, sigmoid};

impl Weights {
    pub fn mlp(&self, mlp: &Mlp, index: usize, input: &[f32]) -> Vec<f32> {
        let [gates, ups] = [&mlp.gate, &mlp.up].map(|matrix| self.apply_one_of(matrix, index, input));
        self.apply_one_of(&mlp.down, index, &gated(mlp.activation, &gates, &ups))
    }

    /// Lowers `margin` to the router's.
    pub fn mix(&self, block: &Experts, stream: &[f32], margin: &mut f32) -> Vec<f32> {
        let (input, router_input) = (normalize(&block.norm, stream), normalize(&block.router.norm, stream));
        let mut sum = vec![0.0; stream.len()];
        let scores = self.apply(&block.router.scores, &router_input);
        *margin = margin.min(block.router.margin(&scores));
        for (expert, weight) in block.router.choose(&scores) {
            add_scaled(&mut sum, weight, &self.mlp(&block.mlp, expert, &input));
        }
        if let Some(shared) = &block.shared {
            let mut own = self.mlp(&shared.mlp, 0, &normalize(&shared.norm, stream));
            if let Some([sum_norm, own_norm]) = &shared.post_norms {
                (sum, own) = (normalize(sum_norm, &sum), normalize(own_norm, &own));
            }
            let weight = shared.gate.as_ref().map_or(1.0, |gate| sigmoid(self.apply(gate, &router_input)[0]));
            add_scaled(&mut sum, weight, &own);
        }
        sum
    }

    pub fn layer_inputs(&self, inputs: &LayerInputs, token: usize, stream: &[f32]) -> Vec<f32> {
        let mut parts = normalize(&inputs.norm, &self.apply(&inputs.projection, stream));
        add_scaled(&mut parts, inputs.table_scale, self.row(&inputs.table, token));
        parts
    }

    pub fn layer_input(&self, block: &LayerInput, stream: &[f32], parts: &[f32]) -> Vec<f32> {
        let part = &parts[block.part * block.gate.rows()..];
        self.apply(&block.down, &gated(Activation::GELU, &self.apply(&block.gate, stream), part))
    }
}

fn gated(activation: Activation, gates: &[f32], ups: &[f32]) -> Vec<f32> {
    gates.iter().zip(ups).map(|(&gate, &up)| activation.apply(gate, up)).collect()
}
