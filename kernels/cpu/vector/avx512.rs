//! Primitives for x86-64-v4.

use std::arch::{asm, x86_64::*};

use bytemuck::{cast_slice, must_cast as cast};

pub type Int = __m512i;
pub type Float = __m512;

opaque_in!(zmm_reg);

/// How many vectors of sums a kernel keeps in registers.
pub const TILE: usize = 6;

primitives! {
    fn splat(word: i32) -> Int = _mm512_set1_epi32(word);
    fn and(a: Int, b: Int) -> Int = _mm512_and_si512(a, b);
    fn or(a: Int, b: Int) -> Int = _mm512_or_si512(a, b);
    fn xor(a: Int, b: Int) -> Int = _mm512_xor_si512(a, b);
    fn add_words(a: Int, b: Int) -> Int = _mm512_add_epi32(a, b);
    fn subtract_words(a: Int, b: Int) -> Int = _mm512_sub_epi32(a, b);
    fn add_halves(a: Int, b: Int) -> Int = _mm512_add_epi16(a, b);
    fn shift_left(a: Int, bits: i32) -> Int = _mm512_sllv_epi32(a, splat(bits));
    fn shift_right(a: Int, bits: i32) -> Int = _mm512_srlv_epi32(a, splat(bits));
    fn shift_each_right(a: Int, bits: Int) -> Int = _mm512_srlv_epi32(a, bits);
    fn byte_products(a: Int, b: Int) -> Int = _mm512_maddubs_epi16(a, b);
    fn half_products(a: Int, b: Int) -> Int = _mm512_madd_epi16(a, b);
    fn look_up_bytes(a: Int, table: [u8; 16]) -> Int = _mm512_shuffle_epi8(cast([table; 4]), a);
    fn zero_extend(halves: [u16; 16]) -> Int = _mm512_cvtepu16_epi32(cast(halves));
    fn from_f16(halves: [u16; 16]) -> Float = _mm512_cvtph_ps(cast(halves));
    fn to_float(a: Int) -> Float = _mm512_cvtepi32_ps(a);
    fn round_to_bytes(a: Float) -> [i8; 16] = cast(_mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a)));
    fn add(a: Float, b: Float) -> Float = _mm512_add_ps(a, b);
    fn subtract(a: Float, b: Float) -> Float = _mm512_sub_ps(a, b);
    fn multiply(a: Float, b: Float) -> Float = _mm512_mul_ps(a, b);
    fn divide(a: Float, b: Float) -> Float = _mm512_div_ps(a, b);
    fn multiply_add(a: Float, b: Float, c: Float) -> Float = _mm512_fmadd_ps(a, b, c);
    fn max(a: Float, b: Float) -> Float = _mm512_max_ps(a, b);
    fn min(a: Float, b: Float) -> Float = _mm512_min_ps(a, b);
    fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());

    fn swap_lanes(a: Float, distance: i32) -> Float = {
        let lanes = cast([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
        _mm512_permutexvar_ps(xor(lanes, splat(distance)), a)
    };

    /// Moves the signs of `a` to `b`, since the instruction takes one side as unsigned.
    fn signed_dot(sum: Int, a: Int, b: Int) -> Int = {
        let b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), splat(0), b);
        add_words(sum, half_products(byte_products(_mm512_abs_epi8(a), b), splat(0x0001_0001)))
    };

    /// Permutes 64 entries at a time and blends by the upper bits, which is several times faster than gathering.
    fn look_up_halves(indices: [Int; 2], table: &[u16]) -> [Int; 2] = {
        let mut found = [splat(0); 2];
        for (page, table) in (0..).zip(cast_slice::<_, [Int; 8]>(table)) {
            for (found, a) in found.iter_mut().zip(indices) {
                let by = |bit: i16, clear, set| {
                    _mm512_mask_blend_epi16(_mm512_test_epi16_mask(a, _mm512_set1_epi16(bit)), clear, set)
                };
                let part = |index: usize| _mm512_permutex2var_epi16(table[2 * index], a, table[2 * index + 1]);
                let (low, high) = (by(64, part(0), part(1)), by(64, part(2), part(3)));
                let reaches = _mm512_cmpge_epu16_mask(a, _mm512_set1_epi16(256 * page));
                *found = _mm512_mask_blend_epi16(reaches, *found, by(128, low, high));
            }
        }
        found
    };

    /// Only where [`has_fused_dot`].
    fn fused_dot(sum: Int, a: Int, b: Int) -> Int = {
        let mut sum = sum;
        asm!(
            "vpdpbusd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
        sum
    };

    /// Only where [`has_fused_dot`].
    fn fused_half_dot(sum: Int, a: Int, b: Int) -> Int = {
        let mut sum = sum;
        asm!(
            "vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(nomem, nostack, preserves_flags),
        );
        sum
    };
}

pub const FUSED_DOT: &str = "vnni";

pub fn has_fused_dot() -> bool {
    is_x86_feature_detected!("avx512vnni")
}
