//! A plan as it lies on the card: matrices in tiles (see `kernels/cuda/weights/tile.cuh`), vectors and caches.

mod attention;
mod delta_net;
mod network;
mod paging;
mod weights;

use std::mem;
use std::ops::Range;

use anyhow::{Result, ensure};
use kiln_abi::{Hold, Options};
use kiln_model::plan::{self, Plan};

use crate::arena::{Arena, Overflow};
use crate::kernels::Kernels;
use crate::upload::Job;
pub use attention::{Attention, Cache, LatentAttention, Rope};
pub use delta_net::DeltaNet;
pub use kiln_model::plan::Activation;
pub use network::{Experts, FeedForward, LayerInput, LayerInputs, Mlp, Router};
pub use paging::{Paging, Plane};
pub use weights::{Norm, TILE_COLUMNS, TILE_ROWS, Table, Weights};

/// What the share does not hold has its shapes, and addresses that mean nothing.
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
    pub hold: Hold,
    /// What must be brought to the card each time that it runs.
    pub streamed: Vec<Job>,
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
    /// Reserves room for a share of the model, run in chunks of `chunk_tokens`, and returns the jobs that will fill it.
    pub fn place(
        plan: &Plan,
        options: &Options,
        chunk_tokens: usize,
        kernels: &Kernels,
        arena: &mut Arena,
        overflow: &mut Overflow,
    ) -> Result<(Self, Vec<Job>)> {
        let (share, (jobs, streamed, norms)) = (options.share, Default::default());
        let mut placer = Placer { options, chunk_tokens, kernels, arena, overflow, jobs, streamed, norms };
        let layer_inputs = plan.layer_inputs_for(plan.held(share).map(|(_, step)| step));
        let predicts = share.has(plan.steps.len());
        let embeds = share.has(0) || layer_inputs.is_some() || (predicts && plan.is_tied());
        let embedding = |placer: &mut Placer| placer.weights([&plan.embedding]);
        // A token reads only its row, so slots for experts are a better use of the card.
        let embedding = match embeds && !plan.is_tied() && share.holds.contains(&Hold::Paged) {
            true => placer.in_host_memory(embedding)?,
            false => placer.only_if(embeds, embedding)?,
        };
        let mut steps = Vec::new();
        for (index, step) in plan.steps.iter().enumerate() {
            let place = |placer: &mut Placer| placer.step(step, share.hold(index), &steps, plan.width);
            steps.push(placer.only_if(share.has(index), place)?);
        }
        let model = Self {
            vocabulary: plan.vocabulary,
            embedding_scale: plan.embedding_scale,
            layer_inputs: layer_inputs.map(|inputs| placer.layer_inputs(inputs)).transpose()?,
            output_norm: placer.norm(&plan.output_norm),
            output: match plan.is_tied() {
                true => embedding.clone(),
                false => placer.only_if(predicts, |placer| placer.weights([&plan.output]))?,
            },
            embedding,
            steps,
        };
        Ok((model, placer.jobs))
    }

    /// The length of the residual stream.
    pub fn width(&self) -> usize {
        self.output.columns
    }

    /// Without the output, which a range of steps may include.
    pub fn steps_in(&self, range: &Range<usize>) -> &[Step] {
        &self.steps[range.start..range.end.min(self.steps.len())]
    }

    /// The inputs for each layer, if a step in the range takes them.
    pub fn layer_inputs_in(&self, range: &Range<usize>) -> Option<&LayerInputs> {
        let takes = |step: &Step| matches!(step.block, Block::LayerInput(_));
        self.layer_inputs.as_ref().filter(|_| self.steps_in(range).iter().any(takes))
    }

    /// The steps in the range up to the last that remembers a token, and the rest.
    pub fn split_steps(&self, range: &Range<usize>) -> (&[Step], &[Step]) {
        let remembers = |step: &Step| match &step.block {
            Block::Attention(block) => block.own_keys.is_some(),
            block => matches!(block, Block::LatentAttention(_) | Block::DeltaNet(_)),
        };
        let steps = self.steps_in(range);
        steps.split_at(steps.iter().rposition(remembers).map_or(0, |last| last + 1))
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
    overflow: &'a mut Overflow,
    jobs: Vec<Job>,
    /// Of the step that is being placed.
    streamed: Vec<Job>,
    /// Equal norms share a place, by which a pass sees that it need not normalise again.
    norms: Vec<(plan::Norm, Norm)>,
}

impl Placer<'_> {
    /// Places something in another arena, and returns the jobs for it.
    fn aside<T>(&mut self, arena: &mut Arena, place: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Vec<Job>)> {
        let (jobs, norms) = (mem::take(&mut self.jobs), mem::take(&mut self.norms));
        mem::swap(self.arena, arena);
        let placed = place(self);
        mem::swap(self.arena, arena);
        self.norms = norms;
        Ok((placed?, mem::replace(&mut self.jobs, jobs)))
    }

    /// Gives what is not `held` no room.
    fn only_if<T>(&mut self, held: bool, place: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if held { place(self) } else { Ok(self.aside(&mut Arena::default(), place)?.0) }
    }

    fn step(&mut self, step: &plan::Step, hold: Hold, earlier: &[Step], width: usize) -> Result<Step> {
        let block = match &step.block {
            plan::Block::Attention(block) => Block::Attention(self.attention(block, earlier)?),
            plan::Block::LatentAttention(block) => Block::LatentAttention(self.latent_attention(block)?),
            plan::Block::DeltaNet(block) => Block::DeltaNet(self.delta_net(block)?),
            plan::Block::FeedForward(block) => Block::FeedForward(self.feed_forward(block, hold)?),
            plan::Block::Experts(block) => Block::Experts(self.experts(block, hold)?),
            plan::Block::LayerInput(block) => Block::LayerInput(self.layer_input(block)?),
        };
        let post = step.post.as_ref().map(|post| Post { norm: self.norm(&post.norm), scale: post.scale });
        if post.is_some() || matches!(block, Block::Experts(Experts { shared: Some(_), .. })) {
            let widest = self.kernels.get("settle")?.shape.rows as usize;
            ensure!(width <= widest, "on a GPU, a model of this family may be {widest} wide, and this one is {width}");
        }
        Ok(Step { block, post, hold, streamed: mem::take(&mut self.streamed) })
    }
}
