// The cache of keys and values, and the heads that go into it.
//
// Heads are padded with zeros to `Size`. Since scores do not depend on the order of a head's values, the members of
// each RoPE pair are stored side by side.
#pragma once

#include "activations.cuh"
#include "primitives/warp.cuh"

constexpr int kPagePositions = 16;

// 16 positions of one head, in the order in which lanes feed them to `mma`: each uint4 is two 16 × 8 operands.
template <int Size>
struct Page {
    uint4 keys[Size / 16][32];    // 16 values of the head × positions 0 to 7, and × positions 8 to 15.
    uint4 values[Size / 16][32];  // 16 positions × 8 values of the head, and × the next 8.

    INLINE void put_key_pair(int position, int pair, uint32_t halves) {
        reinterpret_cast<uint32_t*>(&keys[pair / 8][position % 8 * 4 + pair % 4])[position / 8 * 2 + pair / 4 % 2] = halves;
    }

    INLINE void put_value(int position, int index, float value) {
        Half* const eight = reinterpret_cast<Half*>(&values[index / 16][index % 8 * 4 + position % 8 / 2]);
        eight[index / 8 % 2 * 4 + position / 8 * 2 + position % 2] = static_cast<Half>(narrow_clamped(value, 0.0f));
    }
};

// One attention step of the plan, and the chunk's projections for it.
struct Layer {
    void* cache;  // By sequence, head and page.
    const Place* places;
    const float* projections;  // By split, then token: queries, keys and values.
    const float* frequencies;
    Half* output;
    Norm query_norm, key_norm;
    int heads, kv_heads, head_size, pages;
    int keys_at, values_at, token_stride, splits, split_stride;
    int rotated_pairs, pair_gap;  // The gap is 1 for adjacent pairs, and else `rotated_pairs`.
    float magnitude;
    float query_scale;  // For scores in powers of two.
    int output_stride;

    template <int Size>
    INLINE Page<Size>* pages_of(int sequence, int kv_head) const {
        return static_cast<Page<Size>*>(cache) + static_cast<int64_t>(sequence * kv_heads + kv_head) * pages;
    }

    // A warp's lanes fetch `Count` values each of the head that starts at `start`.
    template <int Count>
    INLINE void fetch(int token, int start, const int (&indices)[Count], float (&values)[Count]) const {
        const float* from = projections + static_cast<int64_t>(token) * token_stride + start;
        UNROLL for (float& value : values) value = 0.0f;
        NO_UNROLL for (int split = 0; split < splits; ++split, from += split_stride) {
            UNROLL for (int i = 0; i < Count; ++i) values[i] += indices[i] < head_size ? from[indices[i]] : 0.0f;
        }
    }

    // A warp normalises, rotates and scales a head, and calls `put(pair, halves)` for each pair.
    template <int Size, class Put>
    INLINE void rotate(int token, int position, int start, Norm norm, float scale, Put put) const {
        int indices[Size / 32];
        float values[Size / 32], weights[Size / 32], turns[Size / 64], total = 0.0f;
        UNROLL for (int i = 0; i < Size / 64; ++i) {
            const int pair = 32 * i + lane_index();
            const bool apart = pair < rotated_pairs && pair_gap > 1;
            indices[2 * i] = apart ? pair : 2 * pair;
            indices[2 * i + 1] = apart ? pair + pair_gap : 2 * pair + 1;
            turns[i] = pair < rotated_pairs ? __fmul_rn(position, __ldg(frequencies + pair)) : 0.0f;
        }
        UNROLL for (int i = 0; i < Size / 32; ++i) weights[i] = norm.weight ? __ldg(norm.weight + indices[i]) : 1.0f;
        fetch(token, start, indices, values);
        if (norm.weight) {
            UNROLL for (float value : values) total += value * value;
            scale *= norm.scale(sum_lanes<32>(total));
        }
        UNROLL for (int i = 0; i < Size / 64; ++i) {
            const int pair = 32 * i + lane_index();
            // The fast sine is accurate near zero only, so whole turns go first, with 2π in two parts.
            const float whole = rintf(turns[i] * 0.15915494f);
            const float angle = fmaf(whole, 1.7484555e-7f, fmaf(whole, -6.2831855f, turns[i]));
            const float size = pair < rotated_pairs ? scale * magnitude : scale;
            const float x = values[2 * i] * weights[2 * i] * size, y = values[2 * i + 1] * weights[2 * i + 1] * size;
            put(pair, narrow_clamped(x * __cosf(angle) - y * __sinf(angle), x * __sinf(angle) + y * __cosf(angle)));
        }
    }

    template <int Size>
    INLINE void prepare_query(int token, int position, int head, uint32_t* query) const {
        rotate<Size>(token, position, head * head_size, query_norm, query_scale,
                     [&](int pair, uint32_t halves) { query[pair] = halves; });
    }

    template <int Size>
    INLINE void append_key(int token, Place place, int kv_head) const {
        Page<Size>& page = pages_of<Size>(place.sequence, kv_head)[place.position / kPagePositions];
        rotate<Size>(token, place.position, keys_at + kv_head * head_size, key_norm, 1.0f,
                     [&](int pair, uint32_t halves) { page.put_key_pair(place.position % kPagePositions, pair, halves); });
    }

    template <int Size>
    INLINE void append_value(int token, Place place, int kv_head) const {
        Page<Size>& page = pages_of<Size>(place.sequence, kv_head)[place.position / kPagePositions];
        int indices[Size / 32];
        float values[Size / 32];
        UNROLL for (int i = 0; i < Size / 32; ++i) indices[i] = 32 * i + lane_index();
        fetch(token, values_at + kv_head * head_size, indices, values);
        UNROLL for (int i = 0; i < Size / 32; ++i) page.put_value(place.position % kPagePositions, indices[i], values[i]);
    }

    // Two values of a head's result, from an even index.
    INLINE void put_output(int token, int head, int index, float x, float y) const {
        Half* const row = output + static_cast<int64_t>(token) * output_stride;
        if (index < head_size) *reinterpret_cast<uint32_t*>(row + shuffled(head * head_size + index)) = narrow_clamped(x, y);
    }
};
