//! How fast memory can be read, which bounds decoding.

use std::time::Instant;

use anyhow::Result;
use memmap2::{Advice, MmapMut};

/// Far more than any cache holds.
const BYTES: usize = 2 << 30;
const PASSES: usize = 8;

/// The best rate, in bytes per second, at which so many threads read every cache line of a buffer in huge pages.
pub fn measure(threads: usize) -> Result<f64> {
    let mut buffer = MmapMut::map_anon(BYTES)?;
    buffer.advise(Advice::HugePage).ok();
    buffer.fill(1);
    let pass = |_| {
        let start = Instant::now();
        std::thread::scope(|scope| {
            buffer.chunks(BYTES.div_ceil(threads)).for_each(|part| _ = scope.spawn(|| read(part)))
        });
        BYTES as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..PASSES).map(pass).fold(0.0, f64::max))
}

fn read(part: &[u8]) -> u8 {
    let first = |line: &[u8; 64]| {
        // Without this, the rate is up to 15% lower, which would flatter the engines.
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch of any address is harmless.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_add(4096).cast());
        }
        line[0]
    };
    std::hint::black_box(part.as_chunks().0.iter().map(first).fold(0, |all, byte| all ^ byte))
}
