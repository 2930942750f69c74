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

// 16 positions of one head, in the order in which lanes feed them to `mma`: each uint4 is two 16 × 8 operands.
template <int Size>
struct KeyPage {
    uint4 keys[Size / 16][32];  // 16 values of the head × positions 0 to 7, and × positions 8 to 15.

    INLINE void put_key_pair(int position, int pair, uint32_t halves) {
        reinterpret_cast<uint32_t*>(&keys[pair / 8][position % 8 * 4 + pair % 4])[position / 8 * 2 + pair / 4 % 2] = halves;
    }

    INLINE uint4 keys_at(int step) const { return keys[step][lane_index()]; }
};

template <int Size>
struct Page : KeyPage<Size> {
    uint4 values[Size / 16][32];  // 16 positions × 8 values of the head, and × the next 8.

    INLINE void put_value(int position, int index, float value) {
        Half* const eight = reinterpret_cast<Half*>(&values[index / 16][index % 8 * 4 + position % 8 / 2]);
        eight[index / 8 % 2 * 4 + position / 8 * 2 + position % 2] = static_cast<Half>(narrow_clamped(value, 0.0f));
    }

    INLINE uint4 values_at(int step) const { return values[step][lane_index()]; }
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
struct Ring {
    Page<Size>* pages;
    uint32_t count, skipped;

    INLINE Ring(Page<Size>* pages, uint32_t count, uint32_t first) : pages(pages), count(count), skipped(first - first % count) {}

    // `page` is less than once around from the first.
    INLINE Page<Size>* operator+(uint32_t page) const { return pages + min(page - skipped, page - skipped - count); }
};
