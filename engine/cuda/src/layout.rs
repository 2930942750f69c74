//! Everything that a share of a model has on the card. Loading and the estimate of memory are this same code.

use anyhow::Result;
use kiln_abi::{Footprint, Options};
use kiln_model::{Capacity, Plan};

use crate::arena::{Arena, Overflow};
use crate::driver::Device;
use crate::kernels::Kernels;
use crate::model::Model;
use crate::scratch::Scratch;
use crate::upload::{Job, Staging};

pub struct Layout {
    pub model: Model,
    /// What fills the model.
    pub jobs: Vec<Job>,
    pub scratch: Scratch,
    pub staging: Staging,
    pub footprint: Footprint,
}

impl Layout {
    pub fn new(
        plan: &Plan,
        options: &Options,
        (device, kernels): (&Device, &Kernels),
        (arena, overflow): &mut (Arena, Overflow),
    ) -> Result<Self> {
        let capacity = capacity(plan, options);
        let (model, jobs) = Model::place(plan, options, capacity.tokens, kernels, arena, overflow)?;
        let model_bytes = arena.bytes;
        let scratch = Scratch::place(&model, capacity, device, arena);
        let staging = Staging::place(jobs.iter().chain(model.steps.iter().flat_map(|step| &step.streamed)), arena);
        let footprint = Footprint {
            weights: (model_bytes - arena.cache_bytes) as u64,
            caches: arena.cache_bytes as u64,
            scratch: (arena.bytes - model_bytes + 2 * overflow.berth_bytes) as u64,
            pinned: overflow.pinned.bytes as u64,
        };
        Ok(Self { model, jobs, scratch, staging, footprint })
    }
}

fn capacity(plan: &Plan, options: &Options) -> Capacity {
    let (sequences, asked) = (options.sequences as usize, options.share.chunk_tokens as usize);
    let tokens = if asked == 0 { plan.gpu_chunk_tokens() } else { asked }.min(options.context as usize * sequences);
    let outputs = if options.share.has(plan.steps.len()) { sequences.clamp(32, 128) } else { 1 };
    Capacity { tokens, outputs: outputs.min(tokens) }
}
