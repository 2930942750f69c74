// The cache of keys and values.
//
// Heads are padded with zeros to `Size`. Since scores do not depend on the order of a head's values, the members of
// each RoPE pair are stored side by side.
#pragma once

#include "activations.cuh"
#include "primitives/tensor.cuh"

constexpr int kPagePositions = 16;

// A latent head's key is its value, and then a tail that is rotated.
constexpr int kLatentValues = 512, kLatentTail = 64, kLatent = kLatentValues + kLatentTail;

// Two 16 × 8 operands of `mma`, in the order in which lanes feed them. Each of their 16 columns is 32 bytes.
using Operands = uint2[2][32];

INLINE uint4 load(const Operands& operands) {
    const uint2 front = operands[0][lane_index()], back = operands[1][lane_index()];
    return {front.x, front.y, back.x, back.y};
}

// Which of the operands' halves is this one.
INLINE uint32_t half_index(uint32_t row, uint32_t column) {
    return 16 * column + row % 8 / 2 * 4 + row / 8 * 2 + row % 2;
}

// 16 positions of one head.
template <int Size>
struct alignas(16) KeyPage {
    Operands keys[Size / 16];  // 16 values of the head × the positions.

    INLINE void put_key_pair(uint32_t position, uint32_t pair, uint32_t halves) {
        reinterpret_cast<uint32_t*>(keys[pair / 8])[half_index(pair % 8 * 2, position) / 2] = halves;
    }

    INLINE uint4 keys_at(int step) const { return load(keys[step]); }
};

template <int Size>
struct Page : KeyPage<Size> {
    Operands values[Size / 16];  // The positions × 16 values of the head.

    INLINE void put_value(uint32_t position, uint32_t index, float value) {
        Half* const halves = reinterpret_cast<Half*>(values[index / 16]);
        halves[half_index(position, index % 16)] = narrow_clamped(value);
    }

    INLINE uint4 values_at(int step) const { return load(values[step]); }
};

// Values are not stored a second time, but turned around as they are read.
template <>
struct Page<kLatent> : KeyPage<kLatent> {
    INLINE uint4 values_at(int step) const {
        const uint4 four = keys_at(step);
        return {transposed(four.x), transposed(four.z), transposed(four.y), transposed(four.w)};
    }
};

// One head's pages, from a given one on. Under a window there are few, and they are used in a ring.
template <int Size>
struct CacheRing {
    Page<Size>* pages;
    uint32_t count, skipped;

    INLINE CacheRing(Page<Size>* pages, uint32_t count, uint32_t first)
        : pages(pages), count(count), skipped(first - first % count) {}

    // `page` is less than once around from the first.
    INLINE Page<Size>* operator+(uint32_t page) const { return pages + min(page - skipped, page - skipped - count); }
};
