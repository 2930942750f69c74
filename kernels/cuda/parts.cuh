// Sums that together make a matrix's result: its splits, or each token's experts.
#pragma once

#include "activations.cuh"

struct Parts {
    const float* start;
    const float* shares;  // The weight of each token's each part; 1 if absent.
    int count, part_stride, token_stride, padding;

    // Adds a token's parts to `sums`. `four(i)` is where sum `i` lies in a row, counted in fours.
    template <int Count, class Four>
    INLINE void add_to(float4 (&sums)[Count], int64_t token, Four four) const {
        constexpr int kAtOnce = Count > 2 ? 1 : 4;
        NO_UNROLL for (int first = 0; first < count; first += kAtOnce) {
            float4 terms[kAtOnce][Count] = {};
            float factors[kAtOnce];
            UNROLL for (int j = 0; j < kAtOnce; ++j) {
                const int64_t part = first + j;
                factors[j] = shares && part < count ? shares[token * count + part] : 1.0f;
                const float4* const row =
                    reinterpret_cast<const float4*>(start + token * token_stride + part * part_stride);
                UNROLL for (int i = 0; i < Count; ++i)
                    if (part < count) terms[j][i] = row[four(i)];
            }
            UNROLL for (int j = 0; j < kAtOnce; ++j) {
                UNROLL for (int i = 0; i < Count; ++i)
                    sums[i] = blend(sums[i], 1.0f, terms[j][i], factors[j]);
            }
        }
    }
};
