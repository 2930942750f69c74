//! A model as plain data: a few fused steps over one residual stream, which each back end executes in its own way.
//!
//! Every shape in a plan has been checked against the others. Vectors are loaded; matrices stay in the file. What a
//! file fuses or interleaves has been taken apart, so each matrix does one thing.

mod attention;
mod delta_net;
mod network;

use kiln_abi::Share;
use kiln_gguf::{Format, Tensor};

use crate::{Family, Outline};
pub use attention::{Attention, Keys, LatentAttention, OwnKeys, Pairing, Rope};
pub use delta_net::DeltaNet;
pub use network::{Activation, Experts, FeedForward, LayerInput, LayerInputs, Mlp, Router, Scoring, Shared, sigmoid};

/// The widest attention head, and the most experts, that back ends must handle.
pub const MAX_HEAD_SIZE: usize = 512;
pub const MAX_EXPERTS: usize = 512;

/// How far a model with windows can be rewound. A back end need only keep a window and this many more positions.
pub const WINDOW_REWIND: u32 = 512;

#[derive(Clone, Debug)]
pub struct Plan {
    pub family: Family,
    /// The length of the residual stream.
    pub width: usize,
    pub vocabulary: usize,
    pub trained_context: u32,
    /// A row for each token. The residual stream starts as that row times `embedding_scale`.
    pub embedding: Matrix,
    pub embedding_scale: f32,
    pub layer_inputs: Option<LayerInputs>,
    pub steps: Vec<Step>,
    pub output_norm: Norm,
    /// The same tensor as the embedding, in a model that ties them.
    pub output: Matrix,
    /// Logits become `cap * tanh(logit / cap)`. That keeps their order, so the engine does it, and no back end.
    pub logit_cap: Option<f32>,
}

/// Adds its block's result to the residual stream.
#[derive(Clone, Debug)]
pub struct Step {
    pub block: Block,
    pub post: Option<Post>,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant, reason = "a plan has a few hundred steps at most")]
pub enum Block {
    Attention(Attention),
    LatentAttention(LatentAttention),
    DeltaNet(DeltaNet),
    FeedForward(FeedForward),
    Experts(Experts),
    LayerInput(LayerInput),
}

/// In place of the plain sum, the stream becomes `(stream + norm(result)) * scale`.
#[derive(Clone, Debug)]
pub struct Post {
    pub norm: Norm,
    pub scale: f32,
}

/// `x * weight / sqrt(mean(x²) + epsilon)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    pub weight: Vec<f32>,
    pub epsilon: f32,
}

/// Maps `columns` inputs to `rows` outputs.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub tensor: Tensor,
    /// For each row of each matrix in the stack.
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

    /// How many matrices lie one after another: one for each expert or head, or else 1.
    pub fn stack(&self) -> usize {
        self.tensor.shape[2]
    }

    /// How many values it has in all.
    pub fn weights(&self) -> usize {
        self.tensor.shape.iter().product()
    }
}

impl Plan {
    pub fn outline(&self) -> Outline {
        let Self { width, vocabulary, logit_cap, .. } = *self;
        Outline { width, vocabulary, steps: self.steps.len() + 1, rewind: self.rewind(), logit_cap }
    }

    /// Enough tokens at once to keep a GPU busy, for which a mixture needs more, since its experts share them out.
    pub fn gpu_chunk_tokens(&self) -> usize {
        if self.blocks().any(|block| matches!(block, Block::Experts(_))) { 4096 } else { 2048 }
    }

    pub fn is_tied(&self) -> bool {
        self.embedding.tensor.name == self.output.tensor.name
    }

    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = &Block> + ExactSizeIterator {
        self.steps.iter().map(|step| &step.block)
    }

    /// The matrices of which each token only looks up its row.
    pub fn tables(&self) -> impl Iterator<Item = &Matrix> {
        [&self.embedding].into_iter().chain(self.layer_inputs.as_ref().map(|inputs| &inputs.table))
    }

    /// The matrices that multiply, in the order of use. One that is used twice comes twice.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.matrices_in(Share::default())
    }

    /// Those of them that a share holds.
    pub fn matrices_in(&self, share: Share) -> impl Iterator<Item = &Matrix> {
        let projection = self.layer_inputs_for(self.held(share).map(|(_, step)| step)).map(|inputs| &inputs.projection);
        let output = share.has(self.steps.len()).then_some(&self.output);
        projection.into_iter().chain(self.held(share).flat_map(|(_, step)| step.block.matrices())).chain(output)
    }

    /// The steps that a share holds, with their indices.
    pub fn held(&self, share: Share) -> impl Iterator<Item = (usize, &Step)> {
        self.steps.iter().enumerate().filter(move |&(index, _)| share.has(index))
    }

    /// The inputs for each layer, if any of `steps` takes them. Whoever runs those makes them anew from the tokens.
    pub fn layer_inputs_for<'a>(&self, steps: impl IntoIterator<Item = &'a Step>) -> Option<&LayerInputs> {
        let taken = |step: &Step| matches!(step.block, Block::LayerInput(_));
        self.layer_inputs.as_ref().filter(|_| steps.into_iter().any(taken))
    }

    /// How far behind the furthest position that it has reached a sequence may go on. It can always start again at 0.
    pub fn rewind(&self) -> u32 {
        let of = |block: &Block| match block {
            Block::DeltaNet(_) => 0,
            Block::Attention(Attention { window: Some(_), .. }) => WINDOW_REWIND,
            _ => u32::MAX,
        };
        self.blocks().map(of).fold(u32::MAX, u32::min)
    }
}

impl Block {
    /// The earlier step whose cache it reads.
    pub fn cache_owner(&self) -> Option<usize> {
        if let Self::Attention(Attention { keys: Keys::Of(owner), .. }) = *self { Some(owner) } else { None }
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Attention(block) => block.matrices(),
            Self::LatentAttention(block) => block.matrices(),
            Self::DeltaNet(block) => block.matrices(),
            Self::FeedForward(block) => block.mlp.matrices().into(),
            Self::Experts(block) => block.matrices(),
            Self::LayerInput(block) => vec![&block.gate, &block.down],
        }
    }
}
