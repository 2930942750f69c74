// Chooses a token's experts from its router's scores.
#pragma once

#include "primitives/pair.cuh"

constexpr int kMaxExperts = 512;

// An order of floats as unsigned integers, in which the zeros are equal and NaN is highest.
INLINE uint32_t ordered(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0f);
    return value != value ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
}

struct Routing {
    const float* scores;  // Absent where no router chooses.
    const float* bias;    // If present, scores go through a sigmoid, and this is added for the choice alone.
    const float* scales;  // If present, a last factor on each expert's share.
    int experts, used;
};

// In shared memory. The whole block chooses together.
struct Choice {
    union {
        uint4 keys[kMaxExperts / 4];
        float shares[kMaxExperts];
    };
    int experts[kMaxExperts];  // The chosen, best first.
    float scores[kMaxExperts];

    // Without a router, a stack's matrices are taken in order.
    INLINE void choose_only(int rank) {
        if (threadIdx.x == 0) experts[rank] = rank;
        __syncthreads();
    }

    INLINE void choose(const Routing& routing) {
        const float* const all_scores = routing.scores;
        const int count = routing.experts;
        uint32_t* const key_of = reinterpret_cast<uint32_t*>(keys);
        NO_UNROLL for (int i = threadIdx.x; i < divide_up(count, 4) * 4; i += blockDim.x) {
            key_of[i] = i < count ? ordered(routing.bias ? sigmoid(all_scores[i]) + routing.bias[i] : all_scores[i]) : 0;
        }
        __syncthreads();
        NO_UNROLL for (int i = threadIdx.x; i < count; i += blockDim.x) {
            const uint32_t own = key_of[i];
            const auto ahead = [&](uint32_t key, int other) -> int { return key > own - (other < i); };
            int rank = 0;
#pragma unroll 4
            for (int j = 0; j < count; j += 4) {
                const uint4 four = keys[j / 4];
                rank += ahead(four.x, j) + ahead(four.y, j + 1) + ahead(four.z, j + 2) + ahead(four.w, j + 3);
            }
            if (rank < routing.used) experts[rank] = i, scores[rank] = all_scores[i];
        }
        __syncthreads();
    }

    // Fills `shares`, for the chosen. A barrier must follow.
    INLINE void weigh(const Routing& routing) {
        const auto weight = [&](int i) { return routing.bias ? sigmoid(scores[i]) : power_of_two((scores[i] - scores[0]) * kLog2E); };
        NO_UNROLL for (int rank = threadIdx.x; rank < routing.used; rank += blockDim.x) {
            float total = 1e-30f;  // Sigmoids can all vanish.
            NO_UNROLL for (int i = 0; i < routing.used; ++i) total += weight(i);
            shares[rank] = __fdividef(weight(rank), total) * (routing.scales ? routing.scales[experts[rank]] : 1.0f);
        }
    }
};
