//! What the planner knows of a model: where it can be cut, and which steps can leave a card without their layer.

use kiln_model::Plan;
use kiln_model::plan::{Block, Step};

pub struct Anatomy {
    /// The first step of each layer, and then the output's.
    pub layers: Vec<usize>,
    /// Those of them at which a device can take over, since no later step reads an earlier one's cache.
    pub cuts: Vec<usize>,
    /// The steps with routed experts, in the order in which they leave a card: the last first.
    pub mixtures: Vec<usize>,
    /// Those, and after them the steps with one network.
    pub networks: Vec<usize>,
    /// How many experts a mixture has, and how many of them a token uses.
    pub experts: u32,
    pub used: u32,
    pub chunk_tokens: u32,
}

impl Anatomy {
    pub fn of(plan: &Plan) -> Self {
        let steps_of = |is: fn(&Block) -> bool| (0..plan.steps.len()).filter(move |&step| is(&plan.steps[step].block));
        let mixes =
            |block: &Block| matches!(block, Block::Attention(_) | Block::LatentAttention(_) | Block::DeltaNet(_));
        let layers: Vec<_> = steps_of(mixes).chain([plan.steps.len()]).collect();
        let reads_before = |cut: usize| move |step: &Step| step.block.cache_owner().is_some_and(|owner| owner < cut);
        let cuts = layers.iter().copied().filter(|&cut| !plan.steps[cut..].iter().any(reads_before(cut))).collect();
        let mixtures: Vec<_> = steps_of(|block| matches!(block, Block::Experts(_))).rev().collect();
        let dense = steps_of(|block| matches!(block, Block::FeedForward(_))).rev();
        let routers =
            || plan.blocks().filter_map(|block| if let Block::Experts(it) = block { Some(&it.router) } else { None });
        Self {
            layers,
            cuts,
            networks: mixtures.iter().copied().chain(dense).collect(),
            mixtures,
            experts: routers().map(|router| router.scores.rows() as u32).max().unwrap_or(1),
            used: routers().map(|router| router.used as u32).max().unwrap_or(1),
            chunk_tokens: plan.gpu_chunk_tokens() as u32,
        }
    }

    /// With the output.
    pub fn steps(&self) -> usize {
        self.layers.last().expect("there is an output") + 1
    }

    /// From how many tokens on it is faster to bring a network to a card than to run it on the CPU.
    ///
    /// Bringing it takes as long as about four tokens take one thread, and four times that from a disk. A mixture
    /// is brought whole, while a token uses only some of it.
    pub fn streaming_tokens(&self, threads: usize, file_is_cached: bool) -> usize {
        threads * (self.experts / self.used) as usize * if file_is_cached { 4 } else { 16 }
    }
}
