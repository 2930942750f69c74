//! A plan as it lies on the card: matrices in tiles (see `kernels/cuda/weights/tile.cuh`), vectors and caches.

mod attention;
mod delta_net;
mod network;
mod weights;

use anyhow::{Result, ensure};
use kiln_abi::Options;
use kiln_model::plan::{self, Plan};

use crate::arena::Arena;
use crate::kernels::Kernels;
use crate::upload::Job;
pub use attention::{Attention, Cache, LatentAttention, Rope};
pub use delta_net::DeltaNet;
pub use kiln_model::plan::Activation;
pub use network::{Experts, FeedForward, LayerInput, LayerInputs, Mlp, Router};
pub use weights::{Norm, TILE_COLUMNS, TILE_ROWS, Table, Weights};

pub struct Model {
    pub vocabulary: usize,
    pub embedding: Weights,
    pub embedding_scale: f32,
    pub layer_inputs: Option<LayerInputs>,
    pub steps: Vec<Step>,
    pub output_norm: Norm,
    pub output: Weights,
}

pub struct Step {
    pub block: Block,
    pub post: Option<Post>,
}

pub enum Block {
    Attention(Attention),
    LatentAttention(LatentAttention),
    DeltaNet(DeltaNet),
    FeedForward(FeedForward),
    Experts(Experts),
    LayerInput(LayerInput),
}

/// The stream becomes `(stream + norm(result)) * scale`.
#[derive(Clone, Copy)]
pub struct Post {
    pub norm: Norm,
    pub scale: f32,
}

/// A matrix, whether its input is floats (or else activations), and how many rows of input it sums over for a token.
pub type Product<'a> = (&'a Weights, bool, usize);

impl Model {
    /// Reserves room for the model, run in chunks of `chunk_tokens`, and returns the jobs that will fill it.
    pub fn place(
        plan: &Plan,
        options: &Options,
        chunk_tokens: usize,
        kernels: &Kernels,
        arena: &mut Arena,
    ) -> Result<(Self, Vec<Job>)> {
        let mut placer = Placer { options, chunk_tokens, kernels, arena, jobs: Vec::new(), norms: Vec::new() };
        let embedding = placer.weights([&plan.embedding])?;
        let mut steps = Vec::new();
        for step in &plan.steps {
            steps.push(placer.step(step, &steps, plan.width)?);
        }
        let model = Self {
            vocabulary: plan.vocabulary,
            embedding_scale: plan.embedding_scale,
            layer_inputs: plan.layer_inputs.as_ref().map(|inputs| placer.layer_inputs(inputs)).transpose()?,
            output_norm: placer.norm(&plan.output_norm),
            output: if plan.is_tied() { embedding.clone() } else { placer.weights([&plan.output])? },
            embedding,
            steps,
        };
        Ok((model, placer.jobs))
    }

    /// The length of the residual stream.
    pub fn width(&self) -> usize {
        self.output.columns
    }

    /// The steps up to the last that remembers a token, and the rest.
    pub fn split_steps(&self) -> (&[Step], &[Step]) {
        let remembers = |step: &Step| match &step.block {
            Block::Attention(block) => block.own_keys.is_some(),
            block => matches!(block, Block::LatentAttention(_) | Block::DeltaNet(_)),
        };
        self.steps.split_at(self.steps.iter().rposition(remembers).map_or(0, |last| last + 1))
    }

    pub fn products(&self) -> impl Iterator<Item = Product<'_>> {
        let of_blocks = self.steps.iter().flat_map(|step| match &step.block {
            Block::Attention(block) => vec![(&block.inputs, true, 1), (&block.output, false, 1)],
            Block::LatentAttention(block) => block.products(),
            Block::DeltaNet(block) => vec![(&block.inputs, true, 1), (&block.output, false, 1)],
            Block::FeedForward(block) => block.mlp.products(1).into(),
            Block::Experts(block) => block.products(),
            Block::LayerInput(block) => vec![(&block.gate, true, 1), (&block.down, false, 1)],
        });
        let others = self.layer_inputs.iter().map(|inputs| &inputs.projection).chain([&self.output]);
        of_blocks.chain(others.map(|weights| (weights, true, 1)))
    }
}

/// Gives each part of a plan its place. The modules beside this one each add their kinds of part.
struct Placer<'a> {
    options: &'a Options<'a>,
    chunk_tokens: usize,
    kernels: &'a Kernels,
    arena: &'a mut Arena,
    jobs: Vec<Job>,
    /// Equal norms share a place, by which a pass sees that it need not normalise again.
    norms: Vec<(plan::Norm, Norm)>,
}

impl Placer<'_> {
    fn step(&mut self, step: &plan::Step, earlier: &[Step], width: usize) -> Result<Step> {
        let block = match &step.block {
            plan::Block::Attention(block) => Block::Attention(self.attention(block, earlier)?),
            plan::Block::LatentAttention(block) => Block::LatentAttention(self.latent_attention(block)?),
            plan::Block::DeltaNet(block) => Block::DeltaNet(self.delta_net(block)?),
            plan::Block::FeedForward(block) => Block::FeedForward(self.feed_forward(block)?),
            plan::Block::Experts(block) => Block::Experts(self.experts(block)?),
            plan::Block::LayerInput(block) => Block::LayerInput(self.layer_input(block)?),
        };
        let post = step.post.as_ref().map(|post| Post { norm: self.norm(&post.norm), scale: post.scale });
        if post.is_some() || matches!(block, Block::Experts(Experts { shared: Some(_), .. })) {
            let widest = self.kernels.get("settle")?.shape.rows as usize;
            ensure!(width <= widest, "on a GPU, a model of this family may be {widest} wide, and this one is {width}");
        }
        Ok(Step { block, post })
    }
}
