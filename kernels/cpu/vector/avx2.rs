//! Primitives for x86-64-v3.

use std::arch::{asm, x86_64::*};

use bytemuck::must_cast as cast;

pub type Int = __m256i;
pub type Float = __m256;

opaque_in!(ymm_reg);

/// How many vectors of sums a kernel keeps in registers.
pub const TILE: usize = 5;

primitives! {
    fn splat(word: i32) -> Int = _mm256_set1_epi32(word);
    fn and(a: Int, b: Int) -> Int = _mm256_and_si256(a, b);
    fn or(a: Int, b: Int) -> Int = _mm256_or_si256(a, b);
    fn xor(a: Int, b: Int) -> Int = _mm256_xor_si256(a, b);
    fn add_words(a: Int, b: Int) -> Int = _mm256_add_epi32(a, b);
    fn subtract_words(a: Int, b: Int) -> Int = _mm256_sub_epi32(a, b);
    fn add_halves(a: Int, b: Int) -> Int = _mm256_add_epi16(a, b);
    fn shift_left(a: Int, bits: i32) -> Int = _mm256_sllv_epi32(a, splat(bits));
    fn shift_right(a: Int, bits: i32) -> Int = _mm256_srlv_epi32(a, splat(bits));
    fn shift_each_right(a: Int, bits: Int) -> Int = _mm256_srlv_epi32(a, bits);
    fn byte_products(a: Int, b: Int) -> Int = _mm256_maddubs_epi16(a, b);
    fn half_products(a: Int, b: Int) -> Int = _mm256_madd_epi16(a, b);
    fn look_up_bytes(a: Int, table: [u8; 16]) -> Int = _mm256_shuffle_epi8(cast([table; 2]), a);
    fn zero_extend(halves: [u16; 8]) -> Int = _mm256_cvtepu16_epi32(cast(halves));
    fn from_f16(halves: [u16; 8]) -> Float = _mm256_cvtph_ps(cast(halves));
    fn to_float(a: Int) -> Float = _mm256_cvtepi32_ps(a);
    fn add(a: Float, b: Float) -> Float = _mm256_add_ps(a, b);
    fn subtract(a: Float, b: Float) -> Float = _mm256_sub_ps(a, b);
    fn multiply(a: Float, b: Float) -> Float = _mm256_mul_ps(a, b);
    fn divide(a: Float, b: Float) -> Float = _mm256_div_ps(a, b);
    fn multiply_add(a: Float, b: Float, c: Float) -> Float = _mm256_fmadd_ps(a, b, c);
    fn max(a: Float, b: Float) -> Float = _mm256_max_ps(a, b);
    fn min(a: Float, b: Float) -> Float = _mm256_min_ps(a, b);
    fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());

    fn swap_lanes(a: Float, distance: i32) -> Float = {
        _mm256_permutevar8x32_ps(a, xor(cast([0, 1, 2, 3, 4, 5, 6, 7]), splat(distance)))
    };

    /// Moves the signs of `a` to `b`, since the instruction takes one side as unsigned.
    fn signed_dot(sum: Int, a: Int, b: Int) -> Int = {
        add_words(sum, half_products(byte_products(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a)), splat(0x0001_0001)))
    };

    fn round_to_bytes(a: Float) -> [i8; 8] = {
        let [low, high] = cast(_mm256_cvtps_epi32(a));
        let halves = _mm_packs_epi32(low, high);
        cast(_mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)))
    };

    /// Only where [`has_fused_dot`].
    fn fused_dot(sum: Int, a: Int, b: Int) -> Int = {
        let mut sum = sum;
        asm!(
            "{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
        sum
    };

    /// Only where [`has_fused_dot`].
    fn fused_half_dot(sum: Int, a: Int, b: Int) -> Int = {
        let mut sum = sum;
        asm!(
            "{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
        sum
    };
}

pub const FUSED_DOT: &str = "vnni";

pub fn has_fused_dot() -> bool {
    is_x86_feature_detected!("avxvnni")
}
