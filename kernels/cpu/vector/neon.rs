//! Primitives for Armv8.

use std::arch::{aarch64::*, asm};

use bytemuck::must_cast as cast;

pub type Int = uint32x4_t;
pub type Float = float32x4_t;

opaque_in!(vreg, ":v");

/// How many vectors of sums a kernel keeps in registers.
pub const TILE: usize = 6;

primitives! {
    fn splat(word: i32) -> Int = vdupq_n_u32(word as u32);
    fn and(a: Int, b: Int) -> Int = vandq_u32(a, b);
    fn or(a: Int, b: Int) -> Int = vorrq_u32(a, b);
    fn xor(a: Int, b: Int) -> Int = veorq_u32(a, b);
    fn add_words(a: Int, b: Int) -> Int = vaddq_u32(a, b);
    fn subtract_words(a: Int, b: Int) -> Int = vsubq_u32(a, b);
    fn add_halves(a: Int, b: Int) -> Int = cast(vaddq_u16(cast(a), cast(b)));
    fn signed_dot(sum: Int, a: Int, b: Int) -> Int = cast(vpadalq_s16(cast(sum), cast(byte_products(a, b))));
    fn fused_half_dot(sum: Int, a: Int, b: Int) -> Int = add_words(sum, half_products(a, b));
    fn shift_left(a: Int, bits: i32) -> Int = vshlq_u32(a, vdupq_n_s32(bits));
    fn shift_right(a: Int, bits: i32) -> Int = vshlq_u32(a, vdupq_n_s32(-bits));
    fn shift_each_right(a: Int, bits: Int) -> Int = vshlq_u32(a, vnegq_s32(cast(bits)));
    fn look_up_bytes(a: Int, table: [u8; 16]) -> Int = cast(vqtbl1q_u8(cast(table), cast(a)));
    fn zero_extend(halves: [u16; 4]) -> Int = vmovl_u16(cast(halves));
    fn to_float(a: Int) -> Float = vcvtq_f32_s32(cast(a));
    fn add(a: Float, b: Float) -> Float = vaddq_f32(a, b);
    fn subtract(a: Float, b: Float) -> Float = vsubq_f32(a, b);
    fn multiply(a: Float, b: Float) -> Float = vmulq_f32(a, b);
    fn divide(a: Float, b: Float) -> Float = vdivq_f32(a, b);
    fn multiply_add(a: Float, b: Float, c: Float) -> Float = vfmaq_f32(c, a, b);
    fn max(a: Float, b: Float) -> Float = vmaxq_f32(a, b);
    fn min(a: Float, b: Float) -> Float = vminq_f32(a, b);
    fn swap_lanes(a: Float, distance: i32) -> Float = if distance == 1 { vrev64q_f32(a) } else { vextq_f32::<2>(a, a) };
    fn from_f16(halves: [u16; 4]) -> Float = vcvt_f32_f16(vreinterpret_f16_u16(cast(halves)));
    fn prefetch(address: *const u8) -> () = asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack));

    fn byte_products(a: Int, b: Int) -> Int = {
        let (a, b): (int8x16_t, int8x16_t) = (cast(a), cast(b));
        cast(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)))
    };

    fn half_products(a: Int, b: Int) -> Int = {
        let (a, b): (int16x8_t, int16x8_t) = (cast(a), cast(b));
        cast(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
    };

    fn round_to_bytes(a: Float) -> [i8; 4] = {
        let halves = vmovn_s32(vcvtnq_s32_f32(a));
        cast(vget_lane_u32::<0>(cast(vmovn_s16(vcombine_s16(halves, halves)))))
    };

    /// Only where [`has_fused_dot`].
    fn fused_dot(sum: Int, a: Int, b: Int) -> Int = {
        let mut sum = sum;
        asm!(
            ".arch_extension dotprod",
            "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(nomem, nostack, preserves_flags),
        );
        sum
    };
}

pub const FUSED_DOT: &str = "dotprod";

pub fn has_fused_dot() -> bool {
    std::arch::is_aarch64_feature_detected!("dotprod")
}
