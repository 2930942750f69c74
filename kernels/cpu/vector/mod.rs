//! The vector layer: all that the kernels know of an instruction set.
//!
//! The level that the crate is compiled for picks one module of primitives on single registers. [`Words`] and
//! [`Floats`] are pairs of registers, so that each value which a kernel broadcasts serves two multiplications.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::{Pod, Zeroable, must_cast as cast, must_cast_ref as cast_ref};
use half::{bf16, f16};
use kiln_gguf::Format;

/// Defines primitives that are one expression of intrinsics each.
macro_rules! primitives {
    ($($(#[$note:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        $(#[$note])*
        #[inline(always)]
        #[allow(unused_unsafe)]
        pub fn $name($($argument: $type),*) -> $result {
            // SAFETY: the module is compiled only for targets that have its instructions.
            unsafe { $body }
        }
    )*};
}

/// Defines `opaque` for a class of registers.
macro_rules! opaque_in {
    ($class:ident $(, $modifier:literal)?) => {
        /// The same value, of which the compiler then knows nothing.
        #[inline(always)]
        pub fn opaque(mut value: Int) -> Int {
            // SAFETY: this is no instruction at all.
            unsafe {
                std::arch::asm!(
                    concat!("/* {", $($modifier,)? "} */"), inout($class) value,
                    options(nomem, nostack, preserves_flags),
                );
            }
            value
        }
    };
}

#[cfg_attr(target_feature = "avx512bw", path = "avx512.rs")]
#[cfg_attr(all(target_feature = "avx2", not(target_feature = "avx512bw")), path = "avx2.rs")]
#[cfg_attr(all(target_arch = "x86_64", not(target_feature = "avx2")), path = "sse.rs")]
#[cfg_attr(target_arch = "aarch64", path = "neon.rs")]
mod isa;

pub use dot::{Dot, HalfDot, Instructions, Plain};
pub use isa::{TILE, prefetch};
pub use table::{Indices, Table};

/// The 32-bit lanes of a vector.
pub const LANES: usize = 2 * size_of::<isa::Int>() / 4;

pub const CACHE_LINE: usize = 64;

/// Asks for what a kernel that streams memory will need soon, when it is about to read `bytes` from `address`.
#[inline(always)]
pub fn read_ahead(address: *const u8, bytes: usize) {
    // Somewhat more than one core reads in the time that memory takes to answer.
    const DISTANCE: usize = 8192;
    prefetch_all(address.wrapping_add(DISTANCE), bytes);
}

/// Asks for what follows `value` in memory.
#[inline(always)]
pub fn prefetch_next<T>(value: &T) {
    prefetch_all(std::ptr::from_ref(value).wrapping_add(1).cast(), size_of::<T>());
}

#[inline(always)]
pub fn prefetch_all(address: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(CACHE_LINE) {
        prefetch(address.wrapping_add(line * CACHE_LINE));
    }
}

/// A vector of 32-bit integers, which some operations take as four bytes or two halves each.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Words([isa::Int; 2]);

/// A vector of `f32`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Floats([isa::Float; 2]);

/// Applies a primitive to both registers of its operands, with any plain arguments after them.
macro_rules! both {
    ($primitive:path: $($vector:expr),+ $(; $plain:expr)?) => {
        [$primitive($($vector.0[0]),+ $(, $plain)?), $primitive($($vector.0[1]),+ $(, $plain)?)]
    };
}

macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $primitive:ident),*) => {$(
        impl $operator for $vector {
            type Output = Self;
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(both!(isa::$primitive: self, other))
            }
        }
    )*};
}

operators!(Words: Add add add_words, Sub sub subtract_words, BitAnd bitand and, BitOr bitor or, BitXor bitxor xor);
operators!(Floats: Add add add, Sub sub subtract, Mul mul multiply, Div div divide);

impl Shl<usize> for Words {
    type Output = Self;
    #[inline(always)]
    fn shl(self, bits: usize) -> Self {
        Self(both!(isa::shift_left: self; bits as i32))
    }
}

impl Shr<usize> for Words {
    type Output = Self;
    #[inline(always)]
    fn shr(self, bits: usize) -> Self {
        Self(both!(isa::shift_right: self; bits as i32))
    }
}

impl BitAnd<u32> for Words {
    type Output = Self;
    #[inline(always)]
    fn bitand(self, mask: u32) -> Self {
        self & Self::splat(mask)
    }
}

impl Words {
    #[inline(always)]
    pub fn splat(word: u32) -> Self {
        Self([isa::splat(word as i32); 2])
    }

    #[inline(always)]
    pub fn widen(halves: &[u16; LANES]) -> Self {
        let [low, high] = cast(*halves);
        Self([isa::zero_extend(low), isa::zero_extend(high)])
    }

    /// Each lane as a signed integer, converted.
    #[inline(always)]
    pub fn to_floats(self) -> Floats {
        Floats(both!(isa::to_float: self))
    }

    /// Each lane's low half as an f16, converted.
    #[inline(always)]
    pub fn halves_to_floats(self) -> Floats {
        let words: [u32; LANES] = cast(self);
        f16::widen(&std::array::from_fn(|lane| f16::from_bits(words[lane] as u16)))
    }

    /// Replaces each byte, which must be below 16, by that entry of `table`.
    #[inline(always)]
    pub fn look_up_bytes(self, table: [u8; 16]) -> Self {
        Self(both!(isa::look_up_bytes: self; table))
    }

    /// The same value. Left to itself, the compiler regroups a run of additions into a tree that spills registers.
    #[inline(always)]
    fn opaque(self) -> Self {
        Self(both!(isa::opaque: self))
    }
}

impl Floats {
    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        cast(Words::splat(value.to_bits()))
    }

    #[inline(always)]
    pub fn lanes(&self) -> &[f32; LANES] {
        cast_ref(self)
    }

    /// `self * factor + addend`, fused where the level can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(both!(isa::multiply_add: self, factor, addend))
    }

    /// The greater of each pair of lanes; a NaN in `self` stays.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(both!(isa::max: other, self))
    }

    /// The lesser of each pair of lanes; a NaN in `self` stays.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(both!(isa::min: other, self))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.reduce(isa::add)
    }

    #[inline(always)]
    pub fn greatest(self) -> f32 {
        self.reduce(isa::max)
    }

    #[inline(always)]
    fn reduce(self, combine: impl Fn(isa::Float, isa::Float) -> isa::Float) -> f32 {
        let mut register = combine(self.0[0], self.0[1]);
        for step in 0..(LANES / 2).ilog2() {
            register = combine(register, isa::swap_lanes(register, 1 << step));
        }
        cast::<_, [f32; LANES / 2]>(register)[0]
    }

    /// The nearest integers, which must fit.
    #[inline(always)]
    pub fn round_to_bytes(self) -> [i8; LANES] {
        cast(both!(isa::round_to_bytes: self))
    }

    /// The exponential, to a few units in the last place; exactly zero below -88.
    #[inline(always)]
    pub fn exp(self) -> Self {
        // Adding this leaves the nearest integer, biased as an exponent is, in the low bits.
        let rounder = Self::splat((3 << 22) as f32 + 127.0);
        let x = self.max(Self::splat(-88.0)).min(Self::splat(88.0));
        let biased = x.mul_add(Self::splat(std::f32::consts::LOG2_E), rounder);
        let power = biased - rounder;
        // ln 2 in two parts, of which the first multiplies exactly.
        let rest = power.mul_add(Self::splat(2.121_944_4e-4), power.mul_add(Self::splat(-355.0 / 512.0), x));
        let mut series = Self::splat(1.0 / 720.0);
        for factorial in [120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
            series = series.mul_add(rest, Self::splat(1.0 / factorial));
        }
        series * cast(cast::<_, Words>(biased) << 23)
    }
}

/// A floating-point type that is stored as it is and widened to `f32` for arithmetic.
pub trait Element: Pod + Sync {
    const FORMAT: Format;

    fn widen(values: &[Self; LANES]) -> Floats;
}

impl Element for f32 {
    const FORMAT: Format = Format::F32;

    #[inline(always)]
    fn widen(values: &[Self; LANES]) -> Floats {
        cast(*values)
    }
}

impl Element for f16 {
    const FORMAT: Format = Format::F16;

    #[inline(always)]
    fn widen(values: &[Self; LANES]) -> Floats {
        let [low, high] = cast(*values);
        Floats([isa::from_f16(low), isa::from_f16(high)])
    }
}

impl Element for bf16 {
    const FORMAT: Format = Format::BF16;

    #[inline(always)]
    fn widen(values: &[Self; LANES]) -> Floats {
        cast(Words::widen(cast_ref(values)) << 16)
    }
}

mod dot;
#[cfg(any(target_feature = "avx2", target_arch = "aarch64"))]
pub mod fused;
mod table;
