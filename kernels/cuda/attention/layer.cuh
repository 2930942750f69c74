// One attention step of the plan, and how the chunk's projections become its queries, keys and values.
#pragma once

#include "attention/cache.cuh"

// Heads of one kind, one after another in each token's row of projections.
struct Heads {
    const float* start;  // Absent if the step has none.
    Norm norm;
    int size, head_stride, token_stride, padding;
};

// Where a head's weighted values go, and what makes them a mean.
struct Result {
    Half* row;
    int start, size;
    float scale;

    // Two values, from an even index.
    INLINE void put(int index, float x, float y) const {
        // Whole runs of 16 stay out of the shuffle, so that a lane's many pairs need only two.
        Half* const pair = row + shuffled(start + (index & 15)) + (index & ~15);
        const uint32_t halves = narrow_clamped(x * scale, y * scale);
        if (index < size) *reinterpret_cast<uint32_t*>(pair) = halves;
    }
};

struct Layer {
    void* cache;  // By sequence, head and page.
    const Place* places;
    const float* frequencies;
    const float* sinks;  // If present, each head's score for a value of zero.
    Half* output;
    Heads queries, keys, values;
    Heads query_tails, key_tails;  // Of latent heads.
    int heads, kv_heads, pages;
    int window;                   // How many positions a query sees.
    int splits, split_stride;     // Of the projections.
    int rotated_pairs, pair_gap;  // The gap is 1 for adjacent pairs, and else `rotated_pairs`.
    float magnitude;
    float query_scale;  // Scores are in powers of two.
    int output_head_stride, output_stride;

    template <int Size>
    INLINE CacheRing<Size> pages_from(int page, int sequence, int kv_head) const {
        const int64_t head = sequence * kv_heads + kv_head;
        return CacheRing<Size>(static_cast<Page<Size>*>(cache) + head * pages, pages, page);
    }

    INLINE int first_seen_by(int position) const { return max(0, position - window + 1); }

    // A warp's lanes fetch `Count` values each of a head, normalised.
    template <int Count>
    INLINE void fetch(const Heads& kind, int token, int head, const int (&indices)[Count], float (&out)[Count]) const {
        const float* from = kind.start + static_cast<int64_t>(token) * kind.token_stride + head * kind.head_stride;
        float weights[Count], total = 0.0f;
        UNROLL for (int i = 0; i < Count; ++i) {
            out[i] = 0.0f;
            weights[i] = kind.norm.weight ? __ldg(kind.norm.weight + indices[i]) : 0.0f;
        }
        NO_UNROLL for (int split = 0; split < splits; ++split, from += split_stride) {
            UNROLL for (int i = 0; i < Count; ++i)
                out[i] += indices[i] < kind.size ? from[indices[i]] : 0.0f;
        }
        if (!kind.norm.weight) return;
        UNROLL for (float value : out)
            total += value * value;
        const float scale = kind.norm.scale(sum_lanes<32>(total));
        UNROLL for (int i = 0; i < Count; ++i)
            out[i] *= weights[i] * scale;
    }

    // A warp fetches and scales a head, rotates its first `pairs` pairs, and calls `put(pair, halves)` for each.
    template <int Size, class Put>
    INLINE void rotate(const Heads& kind, int token, int head, int position, int pairs, float scale, Put put) const {
        int indices[Size / 32];
        float fetched[Size / 32], turns[Size / 64];
        UNROLL for (int i = 0; i < Size / 64; ++i) {
            const int pair = 32 * i + lane_index();
            const bool apart = pair < pairs && pair_gap > 1;
            indices[2 * i] = apart ? pair : 2 * pair;
            indices[2 * i + 1] = apart ? pair + pair_gap : 2 * pair + 1;
            turns[i] = pair < pairs ? __fmul_rn(position, __ldg(frequencies + pair)) : 0.0f;
        }
        fetch(kind, token, head, indices, fetched);
        UNROLL for (int i = 0; i < Size / 64; ++i) {
            const int pair = 32 * i + lane_index();
            // The fast sine is accurate near zero only, so whole turns go first, with 2π in two parts.
            const float whole = rintf(turns[i] * 0.15915494f);
            const float angle = fmaf(whole, 1.7484555e-7f, fmaf(whole, -6.2831855f, turns[i]));
            const float size = pair < pairs ? scale * magnitude : scale;
            const float x = fetched[2 * i] * size, y = fetched[2 * i + 1] * size;
            put(pair, narrow_clamped(x * __cosf(angle) - y * __sinf(angle), x * __sinf(angle) + y * __cosf(angle)));
        }
    }

    // Likewise for a whole query or key, which in a latent head has two sources.
    template <int Size, class Put>
    INLINE void prepare(const Heads& kind, const Heads& tails, int token, int head, int position, float scale,
                        Put put) const {
        if constexpr (Size == kLatent) {
            rotate<kLatentValues>(kind, token, head, position, 0, scale, put);
            rotate<kLatentTail>(tails, token, head, position, rotated_pairs, scale,
                                [&](int pair, uint32_t halves) { put(kLatentValues / 2 + pair, halves); });
        } else {
            rotate<Size>(kind, token, head, position, rotated_pairs, scale, put);
        }
    }

    template <int Size>
    INLINE void prepare_query(int token, int position, int head, uint32_t* query) const {
        prepare<Size>(queries, query_tails, token, head, position, query_scale,
                      [&](int pair, uint32_t halves) { query[pair] = halves; });
    }

    template <int Size>
    INLINE void append_key(int token, int position, int kv_head, Page<Size>* page) const {
        prepare<Size>(keys, key_tails, token, kv_head, position, 1.0f,
                      [&](int pair, uint32_t halves) { page->put_key_pair(position % kPagePositions, pair, halves); });
    }

    template <int Size>
    INLINE void append_value(int token, int position, int kv_head, Page<Size>* page) const {
        if constexpr (Size != kLatent) {
            int indices[Size / 32];
            float fetched[Size / 32];
            UNROLL for (int i = 0; i < Size / 32; ++i)
                indices[i] = 32 * i + lane_index();
            fetch(values, token, kv_head, indices, fetched);
            UNROLL for (int i = 0; i < Size / 32; ++i)
                page->put_value(position % kPagePositions, indices[i], fetched[i]);
        }
    }

    // For a head whose keys gave this highest score and this total of powers.
    INLINE Result result_of(int token, int head, float highest, float total) const {
        if (sinks) total += power_of_two(__ldg(sinks + head) * kLog2E - highest);
        Half* const row = output + static_cast<int64_t>(token) * output_stride;
        return {row, head * output_head_stride, queries.size, __fdividef(1.0f, total)};
    }
};
