//! A model as plain data: a few fused steps over one residual stream, which each back end executes in its own way.
//!
//! Every shape in a plan has been checked against the others. Vectors are loaded; matrices stay in the file.

use kiln_gguf::{Format, Tensor};

use crate::Family;

/// The widest attention head, and the most experts, that back ends must handle.
pub const MAX_HEAD_SIZE: usize = 256;
pub const MAX_EXPERTS: usize = 512;

#[derive(Clone, Debug)]
pub struct Plan {
    pub family: Family,
    /// The length of the residual stream.
    pub width: usize,
    pub vocabulary: usize,
    pub trained_context: u32,
    /// A row for each token.
    pub embedding: Matrix,
    /// Each adds its result to the residual stream.
    pub steps: Vec<Step>,
    pub output_norm: Norm,
    /// The same tensor as the embedding, in a model that ties them.
    pub output: Matrix,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a plan has a few hundred steps at most")]
pub enum Step {
    Attention(Attention),
    FeedForward(FeedForward),
    Experts(Experts),
}

/// Causal attention with grouped queries. Scores are scaled by `head_size^-0.5`.
#[derive(Clone, Debug)]
pub struct Attention {
    pub norm: Norm,
    pub query: Matrix,
    pub key: Matrix,
    pub value: Matrix,
    pub output: Matrix,
    pub heads: usize,
    /// Divides `heads`. Query head `h` reads key and value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
    /// Even.
    pub head_size: usize,
    /// Applied to each head, before the rotation.
    pub query_norm: Option<Norm>,
    pub key_norm: Option<Norm>,
    pub rope: Rope,
}

#[derive(Clone, Debug)]
pub struct FeedForward {
    pub norm: Norm,
    pub mlp: Mlp,
}

/// A mixture of experts: the `used` highest router scores choose them, and a softmax over those weighs them.
#[derive(Clone, Debug)]
pub struct Experts {
    pub norm: Norm,
    /// A row for each expert.
    pub router: Matrix,
    pub used: usize,
    /// Stacks of one matrix for each expert.
    pub mlp: Mlp,
}

/// `down(silu(gate(x)) * up(x))`. None of the three has a bias.
#[derive(Clone, Debug)]
pub struct Mlp {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
}

/// `x * weight / sqrt(mean(x²) + epsilon)`.
#[derive(Clone, Debug)]
pub struct Norm {
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

/// Turns pair `i` of a head by `position * frequencies[i]` and scales it by `magnitude`. The rest of the head stays.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    pub magnitude: f32,
    pub pairing: Pairing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    Adjacent,
    Halves,
}

impl Rope {
    /// Where the two members of pair `i` lie in a head.
    pub fn pair(&self, i: usize) -> (usize, usize) {
        match self.pairing {
            Pairing::Adjacent => (2 * i, 2 * i + 1),
            Pairing::Halves => (i, i + self.frequencies.len()),
        }
    }
}

/// Maps `columns` inputs to `rows` outputs.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub tensor: Tensor,
    pub bias: Option<Vec<f32>>,
}

impl Matrix {
    pub fn format(&self) -> Format {
        self.tensor.format
    }

    pub fn columns(&self) -> usize {
        self.tensor.shape[0]
    }

    /// Of each matrix in the stack.
    pub fn rows(&self) -> usize {
        self.tensor.shape[1]
    }

    /// How many matrices lie one after another: one for each expert, or else 1.
    pub fn stack(&self) -> usize {
        self.tensor.shape[2]
    }
}

impl Plan {
    pub fn is_tied(&self) -> bool {
        self.embedding.tensor.name == self.output.tensor.name
    }

    /// Every matrix, in the order of use. A tied one comes twice.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let inner = self.steps.iter().flat_map(|step| match step {
            Step::Attention(step) => vec![&step.query, &step.key, &step.value, &step.output],
            Step::FeedForward(FeedForward { mlp, .. }) => vec![&mlp.gate, &mlp.up, &mlp.down],
            Step::Experts(Experts { router, mlp, .. }) => vec![router, &mlp.gate, &mlp.up, &mlp.down],
        });
        [&self.embedding].into_iter().chain(inner).chain([&self.output])
    }
}
