//! Primitives for x86-64-v1 (SSE2), and for x86-64-v2, which adds byte products and shuffles.

use std::arch::x86_64::*;

use bytemuck::must_cast as cast;

pub type Int = __m128i;
pub type Float = __m128;

opaque_in!(xmm_reg);

/// How many vectors of sums a kernel keeps in registers.
pub const TILE: usize = 4;

primitives! {
    fn splat(word: i32) -> Int = _mm_set1_epi32(word);
    fn and(a: Int, b: Int) -> Int = _mm_and_si128(a, b);
    fn or(a: Int, b: Int) -> Int = _mm_or_si128(a, b);
    fn xor(a: Int, b: Int) -> Int = _mm_xor_si128(a, b);
    fn add_words(a: Int, b: Int) -> Int = _mm_add_epi32(a, b);
    fn subtract_words(a: Int, b: Int) -> Int = _mm_sub_epi32(a, b);
    fn add_halves(a: Int, b: Int) -> Int = _mm_add_epi16(a, b);
    fn shift_left(a: Int, bits: i32) -> Int = _mm_sll_epi32(a, _mm_cvtsi32_si128(bits));
    fn shift_right(a: Int, bits: i32) -> Int = _mm_srl_epi32(a, _mm_cvtsi32_si128(bits));
    fn half_products(a: Int, b: Int) -> Int = _mm_madd_epi16(a, b);
    fn zero_extend(halves: [u16; 4]) -> Int = _mm_unpacklo_epi16(_mm_cvtsi64_si128(cast(halves)), splat(0));
    fn to_float(a: Int) -> Float = _mm_cvtepi32_ps(a);
    fn add(a: Float, b: Float) -> Float = _mm_add_ps(a, b);
    fn subtract(a: Float, b: Float) -> Float = _mm_sub_ps(a, b);
    fn multiply(a: Float, b: Float) -> Float = _mm_mul_ps(a, b);
    fn divide(a: Float, b: Float) -> Float = _mm_div_ps(a, b);
    fn multiply_add(a: Float, b: Float, c: Float) -> Float = _mm_add_ps(multiply(a, b), c);
    fn max(a: Float, b: Float) -> Float = _mm_max_ps(a, b);
    fn min(a: Float, b: Float) -> Float = _mm_min_ps(a, b);
    fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T0>(address.cast());

    fn shift_each_right(a: Int, bits: Int) -> Int = {
        let (a, bits): ([u32; 4], [u32; 4]) = (cast(a), cast(bits));
        cast::<[u32; 4], _>(std::array::from_fn(|lane| a[lane] >> bits[lane]))
    };

    fn swap_lanes(a: Float, distance: i32) -> Float = {
        if distance == 1 { _mm_shuffle_ps::<0b10_11_00_01>(a, a) } else { _mm_shuffle_ps::<0b01_00_11_10>(a, a) }
    };

    fn round_to_bytes(a: Float) -> [i8; 4] = {
        let halves = _mm_packs_epi32(_mm_cvtps_epi32(a), splat(0));
        cast(_mm_cvtsi128_si32(_mm_packs_epi16(halves, halves)))
    };

    /// Never computes with a subnormal, which is slow on the CPUs of these levels and common in small scales.
    fn from_f16(halves: [u16; 4]) -> Float = {
        let words = zero_extend(halves);
        let magnitude = and(words, splat(0x7fff));
        let special = and(_mm_cmpgt_epi32(magnitude, splat(0x7bff)), splat(0x7f80_0000));
        let normal = or(add_words(shift_left(magnitude, 13), splat((127 - 15) << 23)), special);
        let subnormal = cast(multiply(to_float(magnitude), cast(splat((127 - 24) << 23))));
        let is_normal = _mm_cmpgt_epi32(magnitude, splat(0x3ff));
        let sign = shift_left(and(words, splat(0x8000)), 16);
        cast(or(sign, or(and(is_normal, normal), _mm_andnot_si128(is_normal, subnormal))))
    };
}

#[cfg(target_feature = "ssse3")]
primitives! {
    fn byte_products(a: Int, b: Int) -> Int = _mm_maddubs_epi16(a, b);
    fn look_up_bytes(a: Int, table: [u8; 16]) -> Int = _mm_shuffle_epi8(cast(table), a);

    /// Moves the signs of `a` to `b`, since the instruction takes one side as unsigned.
    fn signed_dot(sum: Int, a: Int, b: Int) -> Int = {
        add_words(sum, half_products(byte_products(_mm_abs_epi8(a), _mm_sign_epi8(b, a)), splat(0x0001_0001)))
    };
}

#[cfg(not(target_feature = "ssse3"))]
primitives! {
    fn even_bytes(a: Int) -> Int = odd_bytes(_mm_slli_epi16::<8>(a));
    fn odd_bytes(a: Int) -> Int = _mm_srai_epi16::<8>(a);

    fn byte_products(a: Int, b: Int) -> Int = {
        add_halves(_mm_mullo_epi16(even_bytes(a), even_bytes(b)), _mm_mullo_epi16(odd_bytes(a), odd_bytes(b)))
    };

    fn signed_dot(sum: Int, a: Int, b: Int) -> Int = {
        let (even, odd) = (half_products(even_bytes(a), even_bytes(b)), half_products(odd_bytes(a), odd_bytes(b)));
        add_words(sum, add_words(even, odd))
    };

    fn look_up_bytes(a: Int, table: [u8; 16]) -> Int = {
        let mut found = splat(0);
        for (index, entry) in (0u8..).zip(table) {
            found = or(found, and(_mm_cmpeq_epi8(a, cast([index; 16])), cast([entry; 16])));
        }
        found
    };
}
