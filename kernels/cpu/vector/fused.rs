//! Dot products by one instruction that sums straight into 32 bits, which only some CPUs of a level have.
//!
//! Each level writes the instruction as assembly. That inlines into generic kernels, where an intrinsic would need a
//! copy of every kernel under its own `target_feature`.

use super::{Dot, Words, isa};

pub struct Fused;

impl Dot for Fused {
    const NAME: &str = isa::FUSED_DOT;
    const CAPACITY: usize = i32::MAX as usize;
    const SIGNED_CODES: bool = cfg!(target_arch = "aarch64");

    fn is_available() -> bool {
        isa::has_fused_dot()
    }

    #[inline(always)]
    fn start(sum: Words) -> Words {
        sum
    }

    #[inline(always)]
    fn step(partial: Words, codes: Words, inputs: Words) -> Words {
        Words(both!(isa::fused_dot: partial, codes, inputs))
    }

    #[inline(always)]
    fn finish(_: Words, partial: Words, _: u16) -> Words {
        partial
    }
}
