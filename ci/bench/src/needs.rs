//! The memory that any engine needs for a model, with a cache of f16.

use std::path::Path;

use anyhow::Result;
use kiln_gguf::Gguf;
use kiln_model::Plan;
use kiln_model::plan::Block;

pub struct Needs {
    /// The weights and the cache that one token reads.
    pub read_bytes: f64,
    /// The file and the cache.
    pub held_bytes: f64,
}

/// For a token at `depth`, and a cache of `context` positions.
pub fn of(model: &Path, depth: usize, context: usize) -> Result<Needs> {
    let plan = Plan::read(&Gguf::open(model)?)?;
    let mut weights: usize = plan.matrices().map(|matrix| matrix.tensor.bytes()).sum();
    for block in plan.blocks() {
        if let Block::Experts(block) = block {
            for matrix in block.mlp.matrices() {
                weights -= matrix.tensor.bytes() / matrix.stack() * (matrix.stack() - block.router.used);
            }
        }
    }
    Ok(Needs {
        read_bytes: (weights + cache_bytes(&plan, depth)) as f64,
        held_bytes: model.metadata()?.len() as f64 + cache_bytes(&plan, context) as f64,
    })
}

fn cache_bytes(plan: &Plan, positions: usize) -> usize {
    let halves = |block: &Block| match block {
        Block::Attention(block) => {
            2 * positions.min(block.window.unwrap_or(positions)) * block.kv_heads * block.head_size
        }
        Block::LatentAttention(block) => positions * (block.latent.rows() + block.rotary_key.rows()),
        _ => 0,
    };
    plan.blocks().map(halves).sum::<usize>() * size_of::<u16>()
}
