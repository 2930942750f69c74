// Two weights at a time: in f16 where tensor cores take them, and in f32 on older cards, whose f16 arithmetic is
// absent or slow. Stored halves are plain words, the first in the low bits.
#pragma once

#include "kernel.cuh"

INLINE float2 widen(uint32_t halves) {
    float2 wide;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(wide.x), "=f"(wide.y)
        : "r"(halves));
    return wide;
}

// For values that are known to be in range.
INLINE uint32_t narrow(float first, float second) {
    uint32_t halves;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(halves)
        : "f"(first), "f"(second));
#endif
    return halves;
}

// Clamps to f16's range. NaN stays NaN, so that a fault shows in the logits.
INLINE uint16_t narrow_clamped(float value) {
    uint16_t half;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.satfinite.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
#else
    // A conversion towards zero never overflows. Veltkamp's splitting has rounded the value to 11 bits before.
    const float rounded = fmaf(value, -8192.0f, fmaf(value, 8192.0f, value));
    asm("cvt.rz.f16.f32 %0, %1;" : "=h"(half) : "f"(rounded));
#endif
    return half;
}

INLINE uint32_t narrow_clamped(float first, float second) {
    uint32_t halves;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(halves) : "f"(first), "f"(second));
#else
    asm("mov.b32 %0, {%1, %2};" : "=r"(halves) : "h"(narrow_clamped(first)), "h"(narrow_clamped(second)));
#endif
    return halves;
}

// (bits & mask) | rest. Left to itself, the compiler spends an instruction on each constant.
INLINE uint32_t insert_masked(uint32_t bits, uint32_t mask, uint32_t rest) {
    uint32_t merged;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(merged) : "r"(bits), "r"(mask), "r"(rest));
    return merged;
}

// An integer becomes a float without a conversion: it is put in the mantissa of a power of two, which is then
// subtracted. `Pair::carrier(at)` is that power in each half of a word, for integers that start at bit `at` of the
// half and end below bit 10. `Pair::integers` takes the carrier and `zero` away again.

#if HAS_TENSOR_CORES

struct Pair {
    uint32_t bits;

    static INLINE Pair from_halves(uint32_t halves) { return {halves}; }
    static INLINE Pair power_of_two(int value) {
        return {0x00010001u * ((__float_as_uint(value) >> 13) - (112 << 10))};
    }
    static INLINE uint32_t carrier(int at) { return 0x00010001u * ((25 - at) << 10); }
    static INLINE Pair integers(uint32_t carried, int at, int zero) {
        Pair out;
        asm("sub.f16x2 %0, %1, %2;" : "=r"(out.bits) : "r"(carried), "r"(carrier(at) + 0x00010001u * (zero << at)));
        return out;
    }

    INLINE float2 floats() const { return widen(bits); }

    // One member, twice.
    INLINE Pair both(int member) const {
        Pair out;
        if (member == 0) asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {a, a};}" : "=r"(out.bits) : "r"(bits));
        else asm("{.reg .f16 a, b; mov.b32 {a, b}, %1; mov.b32 %0, {b, b};}" : "=r"(out.bits) : "r"(bits));
        return out;
    }

    // For magnitudes: gives them the signs in bits 15 and 31.
    INLINE Pair with_signs(uint32_t signs) const { return {insert_masked(signs, 0x80008000, bits)}; }

    INLINE Pair operator-() const {
        Pair out;
        asm("neg.f16x2 %0, %1;" : "=r"(out.bits) : "r"(bits));
        return out;
    }

    INLINE Pair operator+(Pair other) const {
        Pair out;
        asm("add.rn.f16x2 %0, %1, %2;" : "=r"(out.bits) : "r"(bits), "r"(other.bits));
        return out;
    }

    INLINE Pair operator*(Pair other) const {
        Pair out;
        asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(out.bits) : "r"(bits), "r"(other.bits));
        return out;
    }

    INLINE Pair times_plus(Pair factor, Pair term) const {
        Pair out;
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out.bits) : "r"(bits), "r"(factor.bits), "r"(term.bits));
        return out;
    }
};

#else

struct Pair {
    float x, y;

    static INLINE Pair from_halves(uint32_t halves) { return {widen(halves).x, widen(halves).y}; }
    static INLINE Pair power_of_two(int value) { return {1.0f * value, 1.0f * value}; }
    static INLINE uint32_t carrier(int) { return 0; }
    static INLINE Pair integers(uint32_t carried, int at, int zero) {
        const uint32_t power = (150 - at) << 23;
        const float offset = __uint_as_float(power) + zero;
        return {__uint_as_float(__byte_perm(carried, power, 0x7610)) - offset,
                __uint_as_float(__byte_perm(carried, power, 0x7632)) - offset};
    }

    INLINE float2 floats() const { return {x, y}; }
    INLINE Pair both(int member) const { return member == 0 ? Pair{x, x} : Pair{y, y}; }
    INLINE Pair with_signs(uint32_t signs) const { return {signs & 0x8000 ? -x : x, signs & 0x80000000 ? -y : y}; }
    INLINE Pair operator-() const { return {-x, -y}; }
    INLINE Pair operator+(Pair other) const { return {x + other.x, y + other.y}; }
    INLINE Pair operator*(Pair other) const { return {x * other.x, y * other.y}; }
    INLINE Pair times_plus(Pair factor, Pair term) const {
        return {fmaf(x, factor.x, term.x), fmaf(y, factor.y, term.y)};
    }
};

#endif

INLINE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

constexpr float kLog2E = 1.4426950409f;

INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + power_of_two(-kLog2E * x)); }

// __byte_perm without its mask: a nibble of 8 or more fills a byte with the top bit of the byte that it picks.
INLINE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}
