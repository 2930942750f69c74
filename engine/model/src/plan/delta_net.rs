//! The block that remembers earlier positions in a state of fixed size.

use super::{Matrix, Norm};

/// A gated delta net. Its state, and what its convolution has seen, are zero at position 0.
///
/// The rows of `query`, `key` and `value` are channels, in that order. Each is convolved over the latest positions and
/// goes through SiLU. Each head of `q` and `k` is divided by `sqrt(Σx² + head_norm.epsilon)`. Then, with a square
/// state `S` for each value head `h`:
///
/// ```text
/// S *= exp(decay_rates[h] * softplus(decay(x)[h]))
/// S += k ⊗ sigmoid(strength(x)[h]) * (v - kS)
/// result = head_norm(qS / sqrt(HEAD_SIZE)) * silu(gate(x))
/// ```
///
/// `output` takes the heads' results.
#[derive(Clone, Debug)]
pub struct DeltaNet {
    pub norm: Norm,
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    pub gate: Matrix,
    /// A row for each value head. `decay` has a bias.
    pub strength: Matrix,
    pub decay: Matrix,
    pub output: Matrix,
    /// For each channel, the oldest position's weight first.
    pub convolution: Vec<[f32; Self::TAPS]>,
    pub decay_rates: Vec<f32>,
    pub head_norm: Norm,
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    /// How many value heads in a row read the same key head: see [`DeltaNet::key_head`].
    pub neighbours: usize,
}

impl DeltaNet {
    /// Every published model has these sizes, so back ends may build on them.
    pub const HEAD_SIZE: usize = 128;
    pub const TAPS: usize = 4;

    /// The query and key head that a value head reads.
    pub fn key_head(&self, value_head: usize) -> usize {
        value_head / self.neighbours % self.key_heads
    }

    /// The share of its state that a value head keeps, from its row of `decay`.
    pub fn kept(&self, value_head: usize, decay: f32) -> f32 {
        let softplus = decay.max(0.0) + (-decay.abs()).exp().ln_1p();
        (self.decay_rates[value_head] * softplus).exp()
    }

    pub(super) fn matrices(&self) -> Vec<&Matrix> {
        vec![&self.query, &self.key, &self.value, &self.gate, &self.strength, &self.decay, &self.output]
    }
}
