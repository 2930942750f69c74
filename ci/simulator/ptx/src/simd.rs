//! Compiles each operation once for every vector level of the host, and holds the few hand-vectorised primitives.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use crate::fault::Outcome;
use crate::run::{Context, Lanes};

pub type Operation = Box<dyn Fn(&mut Context) -> Outcome + Send + Sync>;

/// An 8 x 8 matrix by rows, which is also the two halves in each lane of a register.
pub type Tile = [f32; 64];

/// The level that the surrounding code is compiled for. It is a constant once inlined.
#[derive(Clone, Copy, PartialEq)]
pub struct Simd {
    avx2: bool,
}

/// Boxes the best build of `operation`, which must be `#[inline(always)]` to gain from it.
pub fn specialise(operation: impl Fn(&mut Context, Simd) -> Outcome + Send + Sync + 'static) -> Operation {
    macro_rules! build_for {
        ($($feature:tt),+) => {
            #[cfg(target_arch = "x86_64")]
            if $(is_x86_feature_detected!($feature))&&+ {
                $(#[target_feature(enable = $feature)])+
                fn build(operation: impl Fn(&mut Context, Simd) -> Outcome + Send + Sync + 'static) -> Operation {
                    Box::new(move |context| operation(context, Simd { avx2: true }))
                }
                // SAFETY: the features were detected above.
                return unsafe { build(operation) };
            }
        };
    }
    build_for!("avx512f", "avx512bw", "avx512dq", "avx512vl", "bmi1", "bmi2", "f16c");
    build_for!("avx2", "fma", "bmi1", "bmi2", "f16c");
    Box::new(move |context| operation(context, Simd { avx2: false }))
}

// SAFETY, for each intrinsic below: `avx2` is set only where AVX2, FMA and F16C were detected.
impl Simd {
    /// Both halves of each lane as floats.
    #[inline(always)]
    pub fn widen(self, pairs: Lanes) -> Tile {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            let (halves, mut rows): ([__m128i; 8], [__m256; 8]) = (cast(pairs), cast([0u32; 64]));
            for row in 0..8 {
                rows[row] = unsafe { _mm256_cvtph_ps(halves[row]) };
            }
            return cast(rows);
        }
        each(cast(pairs), |half| f16::from_bits(half).to_f32())
    }

    /// The reverse of `widen`, rounding to nearest.
    #[inline(always)]
    pub fn narrow(self, floats: Tile) -> Lanes {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            let (rows, mut halves): ([__m256; 8], [__m128i; 8]) = (cast(floats), cast([0u16; 64]));
            for row in 0..8 {
                halves[row] = unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(rows[row]) };
            }
            return cast(halves);
        }
        cast(each(floats, |float| f16::from_f32(float).to_bits()))
    }

    /// `sum += left * right`.
    #[inline(always)]
    pub fn multiply_add(self, sum: &mut Tile, left: &Tile, right: &Tile) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            let (mut rows, right): ([__m256; 8], [__m256; 8]) = (cast(*sum), cast(*right));
            // From memory a broadcast is free; from registers it would be a shuffle.
            let left = std::hint::black_box(left);
            for inner in 0..8 {
                for row in 0..8 {
                    rows[row] =
                        unsafe { _mm256_fmadd_ps(_mm256_set1_ps(left[8 * row + inner]), right[inner], rows[row]) };
                }
            }
            return *sum = cast(rows);
        }
        multiply_add_plainly(sum, left, right);
    }
}

#[inline(never)]
fn each<A, B>(values: [A; 64], convert: fn(A) -> B) -> [B; 64] {
    values.map(convert)
}

/// Gives the same bits as fused arithmetic, since a product of two halves is exact.
#[inline(never)]
fn multiply_add_plainly(sum: &mut Tile, left: &Tile, right: &Tile) {
    for (index, sum) in sum.iter_mut().enumerate() {
        for inner in 0..8 {
            *sum += left[index / 8 * 8 + inner] * right[8 * inner + index % 8];
        }
    }
}

/// The same as `Simd::widen`, for bfloat16.
pub fn widen_bfloat(pairs: Lanes) -> Tile {
    each(cast(pairs), |half: u16| f32::from_bits(u32::from(half) << 16))
}

/// Transposes an 8 x 8 matrix of halves.
#[inline(always)]
pub fn transpose(pairs: Lanes) -> Lanes {
    #[cfg(target_arch = "x86_64")]
    {
        // Three perfect shuffles of the rows.
        let mut rows: [__m128i; 8] = cast(pairs);
        for _ in 0..3 {
            let before = rows;
            for row in 0..4 {
                // SAFETY: SSE2 is part of x86-64.
                rows[2 * row] = unsafe { _mm_unpacklo_epi16(before[row], before[row + 4]) };
                rows[2 * row + 1] = unsafe { _mm_unpackhi_epi16(before[row], before[row + 4]) };
            }
        }
        cast(rows)
    }
    #[cfg(not(target_arch = "x86_64"))]
    cast(std::array::from_fn::<u16, 64, _>(|index| cast::<_, [u16; 64]>(pairs)[index % 8 * 8 + index / 8]))
}
