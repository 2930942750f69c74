//! Blocks that work on each token alone.

use kiln_abi::Candidate;

use super::{Matrix, Norm};
use crate::select_top;

#[derive(Clone, Debug)]
pub struct FeedForward {
    pub norm: Norm,
    pub mlp: Mlp,
}

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Debug)]
pub struct Mlp {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub activation: Activation,
}

/// Every family's gating is one formula, [`Activation::apply`], so that no kernel has to branch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Activation {
    pub slope: f32,
    pub cubic: f32,
    pub limit: f32,
    pub offset: f32,
}

/// The weighted sum of the networks that a router chooses.
#[derive(Clone, Debug)]
pub struct Experts {
    pub norm: Norm,
    pub router: Router,
    /// Stacks of one matrix for each expert.
    pub mlp: Mlp,
    pub shared: Option<Shared>,
}

#[derive(Clone, Debug)]
pub struct Router {
    /// Of the residual stream; in most families the same as the experts'.
    pub norm: Norm,
    /// A row for each expert.
    pub scores: Matrix,
    pub used: usize,
    pub scoring: Scoring,
    /// For each expert, a last factor on its weight.
    pub scales: Option<Vec<f32>>,
}

#[derive(Clone, Debug)]
pub enum Scoring {
    /// The highest scores choose, and a softmax over those weighs.
    Softmax,
    /// The highest `sigmoid(score) + bias` choose, and their sigmoids, scaled to a sum of one, weigh.
    Sigmoid { bias: Vec<f32> },
}

/// A network that every token goes through, and whose result is added to the experts' sum.
#[derive(Clone, Debug)]
pub struct Shared {
    /// Of the residual stream; in most families the same as the experts'.
    pub norm: Norm,
    pub mlp: Mlp,
    /// One row, of the router's input. Its sigmoid weighs the result.
    pub gate: Option<Matrix>,
    /// Applied before the two are added: to the experts' sum, and to this network's result.
    pub post_norms: Option<[Norm; 2]>,
}

/// A vector for each [`LayerInput`] block, made from the token and the residual stream as it starts.
///
/// Part `i` is `norm(part i of projection(stream)) + table_scale * part i of the token's row of table`.
#[derive(Clone, Debug)]
pub struct LayerInputs {
    pub table: Matrix,
    pub table_scale: f32,
    pub projection: Matrix,
    /// As long as a part.
    pub norm: Norm,
}

/// `down(GELU(gate(stream), part))`, with a part of the plan's [`LayerInputs`]. The stream is not normalised.
#[derive(Clone, Debug)]
pub struct LayerInput {
    pub gate: Matrix,
    pub down: Matrix,
    pub part: usize,
}

impl Mlp {
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }
}

impl Activation {
    pub const SILU: Self = Self { slope: 1.0, cubic: 0.0, limit: f32::INFINITY, offset: 0.0 };
    /// The tanh form: the slope is `sqrt(8 / π)`.
    pub const GELU: Self = Self { slope: 1.595_769, cubic: 1.595_769 * 0.044_715, ..Self::SILU };
    pub const CLAMPED_SILU: Self = Self { slope: 1.702, cubic: 0.0, limit: 7.0, offset: 1.0 };

    pub fn apply(self, gate: f32, up: f32) -> f32 {
        let (gate, up) = (gate.min(self.limit), up.clamp(-self.limit, self.limit));
        gate * (up + self.offset) * sigmoid(gate * (self.slope + self.cubic * gate * gate))
    }
}

pub fn sigmoid(value: f32) -> f32 {
    (1.0 + (-value).exp()).recip()
}

impl Router {
    /// The experts for a token with these scores, the best first, each with its weight.
    pub fn choose(&self, scores: &[f32]) -> Vec<(usize, f32)> {
        let best = self.best(scores, self.used);
        let weight = |expert: usize| match self.scoring {
            Scoring::Softmax => (scores[expert] - best[0].logit).exp(),
            Scoring::Sigmoid { .. } => sigmoid(scores[expert]),
        };
        let experts = best.iter().map(|expert| expert.token as usize);
        let total = experts.clone().map(weight).sum::<f32>().max(f32::MIN_POSITIVE);
        let scale = |expert: usize| self.scales.as_ref().map_or(1.0, |scales| scales[expert]);
        experts.map(|expert| (expert, weight(expert) / total * scale(expert))).collect()
    }

    /// By how much the last expert that is chosen beats the first that is not.
    pub(crate) fn margin(&self, scores: &[f32]) -> f32 {
        let best = self.best(scores, self.used + 1);
        best.get(self.used).map_or(f32::INFINITY, |next| best[self.used - 1].logit - next.logit)
    }

    fn best(&self, scores: &[f32], count: usize) -> Vec<Candidate> {
        let rank = |(expert, &score): (usize, &f32)| match &self.scoring {
            Scoring::Softmax => Candidate { token: expert as u32, logit: score },
            Scoring::Sigmoid { bias } => Candidate { token: expert as u32, logit: sigmoid(score) + bias[expert] },
        };
        select_top(scores.iter().enumerate().map(rank), count)
    }
}

impl Experts {
    pub(super) fn matrices(&self) -> Vec<&Matrix> {
        let shared = self.shared.iter().flat_map(|shared| shared.gate.iter().chain(shared.mlp.matrices()));
        [&self.router.scores].into_iter().chain(self.mlp.matrices()).chain(shared).collect()
    }
}
