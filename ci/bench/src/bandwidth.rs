//! The two figures that bound decoding: how fast memory can be read, and how much of it a token needs.

use std::path::Path;

use anyhow::Result;
use kiln_gguf::Gguf;
use kiln_model::Plan;
use kiln_model::plan::Block;
use memmap2::{Advice, MmapMut};

/// Far more than any cache holds.
const BYTES: usize = 2 << 30;
const PASSES: usize = 8;

/// The best rate, in bytes per second, at which so many threads read every cache line of a buffer in huge pages.
pub fn measure(threads: usize, cpu_time: bool) -> Result<f64> {
    let now = || {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        let clock = if cpu_time { libc::CLOCK_PROCESS_CPUTIME_ID } else { libc::CLOCK_MONOTONIC };
        // SAFETY: the call only fills `time`.
        unsafe { libc::clock_gettime(clock, &mut time) };
        time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
    };
    let mut buffer = MmapMut::map_anon(BYTES)?;
    buffer.advise(Advice::HugePage).ok();
    buffer.fill(1);
    let read = |part: &[u8]| std::hint::black_box(part.as_chunks::<64>().0.iter().fold(0, |all, line| all ^ line[0]));
    let pass = |_| {
        let start = now();
        std::thread::scope(|scope| {
            buffer.chunks(BYTES.div_ceil(threads)).for_each(|part| _ = scope.spawn(|| read(part)))
        });
        BYTES as f64 / (now() - start)
    };
    Ok((0..PASSES).map(pass).fold(0.0, f64::max))
}

/// The bytes of weights, and of an f16 cache of `depth` positions, that one token reads.
pub fn bytes_a_token(model: &Path, depth: usize) -> Result<f64> {
    let plan = Plan::read(&Gguf::open(model)?)?;
    let mut bytes: usize = plan.matrices().map(|matrix| matrix.tensor.bytes()).sum();
    for block in plan.blocks() {
        match block {
            Block::Attention(block) => {
                bytes +=
                    2 * depth.min(block.window.unwrap_or(depth)) * block.kv_heads * block.head_size * size_of::<u16>()
            }
            Block::LatentAttention(block) => {
                bytes += depth * (block.latent.rows() + block.rotary_key.rows()) * size_of::<u16>()
            }
            Block::Experts(block) => {
                for matrix in block.mlp.matrices() {
                    bytes -= matrix.tensor.bytes() / matrix.stack() * (matrix.stack() - block.router.used);
                }
            }
            _ => {}
        }
    }
    Ok(bytes as f64)
}
