// Sums that together make a matrix's result: its splits, or each token's experts.
#pragma once

#include "activations.cuh"

struct Parts {
    const float* start;
    const float* shares;  // The weight of each token's each part; 1 if absent.
    int count, part_stride, token_stride, padding;

    // `four` counts a row's values in fours.
    INLINE float4 add_one(float4 sum, int64_t token, int64_t part, int four) const {
        const float4 term = reinterpret_cast<const float4*>(start + token * token_stride + part * part_stride)[four];
        return blend(sum, 1.0f, term, shares ? shares[token * count + part] : 1.0f);
    }

    INLINE float4 add_to(float4 sum, int64_t token, int four) const {
#pragma unroll 4
        for (int part = 0; part < count; ++part) sum = add_one(sum, token, part, four);
        return sum;
    }
};
