//! Copies what the card keeps of one sequence to another.

use anyhow::Result;
use kiln_abi::{Fork, Hold};

use crate::driver::{Address, Stream};
use crate::model::{Block, Cache, Model};

pub fn copy(model: &Model, Fork { from, to, length }: Fork, stream: &Stream) -> Result<()> {
    // Of an array by sequence, some bytes of each entry.
    let copy = |start: Address, stride: usize, bytes: usize| {
        let [to, from] = [to, from].map(|sequence| start + Address::from(sequence) * stride as Address);
        stream.copy(to, from, bytes)
    };
    let copy_cache = |cache: &Cache| {
        let (head, used) = (cache.head_bytes(usize::MAX), cache.head_bytes(length as usize));
        (0..cache.kv_heads).try_for_each(|at| copy(cache.start + (at * head) as Address, cache.kv_heads * head, used))
    };
    for step in model.steps.iter().filter(|step| step.hold != Hold::Absent) {
        match &step.block {
            Block::Attention(block) if block.own_keys.is_some() => copy_cache(&block.cache)?,
            Block::LatentAttention(block) => copy_cache(&block.cache)?,
            Block::DeltaNet(block) => {
                let mut memories = [block.states, block.history].into_iter().zip(block.sequence_bytes);
                memories.try_for_each(|(start, bytes)| copy(start, bytes, bytes))?;
            }
            _ => {}
        }
    }
    // Kernels may start before the work ahead of them has ended.
    Ok(stream.synchronize()?)
}
