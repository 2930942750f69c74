//! The vector layer: all that the kernels know of an instruction set.
//!
//! The level that the crate is compiled for picks one module of primitives on single registers. [`Words`] and
//! [`Floats`] are pairs of registers, so that each value which a kernel broadcasts serves two multiplications.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use bytemuck::{Pod, Zeroable, must_cast as cast, must_cast_ref as cast_ref};
use half::{bf16, f16};

/// Defines primitives that are one expression of intrinsics each.
macro_rules! primitives {
    ($($(#[$note:meta])* fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        $(#[$note])*
        #[inline(always)]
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

pub use isa::{TILE, prefetch};

/// The 32-bit lanes of a vector.
pub const LANES: usize = 2 * size_of::<isa::Int>() / 4;

pub const CACHE_LINE: usize = 64;

/// Asks for what a kernel that streams memory will need soon, when it is about to read `bytes` from `address`.
#[inline(always)]
pub fn read_ahead(address: *const u8, bytes: usize) {
    // Somewhat more than one core reads in the time that memory takes to answer.
    const DISTANCE: usize = 8192;
    for line in (0..bytes).step_by(CACHE_LINE) {
        prefetch(address.wrapping_add(DISTANCE + line));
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

operators!(Words: Add add add_words, BitAnd bitand and, BitOr bitor or, BitXor bitxor xor);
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

    /// Replaces each half by the entry of `table` that it names.
    #[inline(always)]
    pub fn look_up_halves<const N: usize>(self, table: &Table<N>) -> Self {
        Self(both!(isa::look_up_halves: self; &table.0))
    }
}

/// A table for [`Words::look_up_halves`], whose length is a power of two from 256 on.
#[repr(C, align(64))]
pub struct Table<const N: usize>(pub [u16; N]);

/// The primitive of [`Words::look_up_halves`], for levels that have no instruction for it.
#[cfg(not(target_feature = "avx512bw"))]
#[inline(always)]
pub fn look_up_each_half(indices: isa::Int, table: &[u16]) -> isa::Int {
    let indices: [u16; LANES] = cast(indices);
    cast::<[u16; LANES], _>(std::array::from_fn(|half| table[usize::from(indices[half]) % table.len()]))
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
    fn widen(values: &[Self; LANES]) -> Floats;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(values: &[Self; LANES]) -> Floats {
        cast(*values)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen(values: &[Self; LANES]) -> Floats {
        let [low, high] = cast(*values);
        Floats([isa::from_f16(low), isa::from_f16(high)])
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen(values: &[Self; LANES]) -> Floats {
        cast(Words::widen(cast_ref(values)) << 16)
    }
}

/// A way to sum, in each lane, the products of four unsigned bytes (codes) and four signed ones (inputs, -127 to 127).
pub trait Dot: 'static {
    const NAME: &str;
    /// The greatest magnitude that a partial sum can hold, counting two products for each call of `step`.
    const CAPACITY: usize;
    /// Whether `step` takes codes as signed after all, which matters for those above 127.
    const SIGNED_CODES: bool = false;

    fn is_available() -> bool;

    /// A partial sum that is to be added to `sum`.
    fn start(sum: Words) -> Words;

    fn step(partial: Words, codes: Words, inputs: Words) -> Words;

    /// Adds a partial sum, times `weight`, to the `sum` that it was started with. The weight is 1 unless codes were
    /// split to fit `CAPACITY`.
    fn finish(sum: Words, partial: Words, weight: u16) -> Words;
}

/// Dot products through 16-bit sums, which every level has.
pub struct Pairwise;

impl Dot for Pairwise {
    const NAME: &str = "plain";
    const CAPACITY: usize = i16::MAX as usize;

    fn is_available() -> bool {
        true
    }

    #[inline(always)]
    fn start(_: Words) -> Words {
        Words::zeroed()
    }

    #[inline(always)]
    fn step(partial: Words, codes: Words, inputs: Words) -> Words {
        // Left to itself, the compiler regroups a run of these additions into a tree that spills from the registers.
        Words(both!(isa::opaque: Words(both!(isa::add_byte_products: partial, codes, inputs))))
    }

    #[inline(always)]
    fn finish(sum: Words, partial: Words, weight: u16) -> Words {
        let weights = Words::splat(u32::from(weight) * 0x0001_0001);
        sum + Words(both!(isa::half_products: partial, weights))
    }
}

#[cfg(any(target_feature = "avx2", target_arch = "aarch64"))]
pub mod fused;
