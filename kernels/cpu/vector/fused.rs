//! Dot products by one instruction that sums straight into 32 bits, which only some CPUs of a level have.
//!
//! Each level writes the instruction as assembly. That inlines into generic kernels, where an intrinsic would need a
//! copy of every kernel under its own `target_feature`. It is not marked pure, so that the compiler keeps the
//! kernel's order, and its use of registers.

use super::dot::{Dot, HalfDot, Instructions};
use super::{Words, isa};

pub struct Fused;

impl Instructions for Fused {
    const NAME: &str = isa::FUSED_DOT;
    const HALVES_BEAT_FLOATS: bool = cfg!(target_arch = "x86_64");
    type Small = Self;

    fn is_available() -> bool {
        isa::has_fused_dot()
    }
}

impl Dot for Fused {
    const SIGNED_CODES: bool = cfg!(target_arch = "aarch64");

    #[inline(always)]
    fn step(partial: Words, codes: Words, inputs: Words) -> Words {
        Words(both!(isa::fused_dot: partial, codes, inputs))
    }
}

impl HalfDot for Fused {
    const LARGEST: i16 = i16::MAX;
    const TILE: usize = 6;

    #[inline(always)]
    fn step(sum: Words, [w, v]: [Words; 2], [x, y]: [Words; 2]) -> Words {
        let sum = Words(both!(isa::fused_half_dot: sum, w, x));
        Words(both!(isa::fused_half_dot: sum, v, y))
    }
}
