// Chooses a token's experts from its router's scores.
#pragma once

#include "primitives/pair.cuh"

constexpr int kMaxExperts = 512;

// An order of floats as unsigned integers, in which the zeros are equal and NaN is highest.
INLINE uint32_t ordered(float value) {
    const uint32_t bits = __float_as_uint(value + 0.0f);
    return value != value ? 0xffffffff : bits >> 31 ? ~bits : bits | 0x80000000;
}

// In shared memory. The whole block chooses together.
struct Choice {
    uint4 keys[kMaxExperts / 4];
    int experts[kMaxExperts];  // The chosen, best first.
    float scores[kMaxExperts];

    // For a matrix that is no stack.
    INLINE void choose_only() {
        if (threadIdx.x == 0) experts[0] = 0, scores[0] = 0.0f;
        __syncthreads();
    }

    INLINE void choose(const float* all_scores, int count, int used) {
        uint32_t* const key_of = reinterpret_cast<uint32_t*>(keys);
        NO_UNROLL for (int i = threadIdx.x; i < divide_up(count, 4) * 4; i += blockDim.x) {
            key_of[i] = i < count ? ordered(all_scores[i]) : 0;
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
            if (rank < used) experts[rank] = i, scores[rank] = all_scores[i];
        }
        __syncthreads();
    }

    // The softmax over the chosen.
    INLINE float share(int rank, int used) const {
        float total = 0.0f;
        NO_UNROLL for (int i = 0; i < used; ++i) total += power_of_two((scores[i] - scores[0]) * kLog2E);
        return __fdividef(power_of_two((scores[rank] - scores[0]) * kLog2E), total);
    }
};
