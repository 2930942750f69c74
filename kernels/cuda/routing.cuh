// Chooses a token's experts from its router's scores.
#pragma once

#include "primitives/pair.cuh"
#include "primitives/warp.cuh"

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

// In shared memory. One warp chooses.
struct Choice {
    int experts[kMaxExperts];  // The chosen, best first.
    float shares[kMaxExperts];

    INLINE void choose(const Routing& routing) {
        if (routing.experts <= 128) choose_among<128>(routing);
        else choose_among<kMaxExperts>(routing);
        __syncwarp();
    }

    template <int Most>
    INLINE void choose_among(const Routing& routing) {
        const auto expert = [](int own) -> uint32_t { return 32 * own + lane_index(); };
        uint32_t keys[Most / 32];  // 0 once chosen, and past the last.
        UNROLL for (int own = 0; own < Most / 32; ++own)
            keys[own] = __float_as_uint(routing.scores[min(expert(own), routing.experts - 1)]);
        UNROLL for (int own = 0; own < Most / 32; ++own) {
            const float score = __uint_as_float(keys[own]);
            if (expert(own) >= routing.experts) keys[own] = 0;
            else keys[own] = ordered(routing.bias ? sigmoid(score) + routing.bias[expert(own)] : score);
        }
        NO_UNROLL for (int rank = 0; rank < routing.used; ++rank) {
            uint32_t best = 0, lowest = 0;
            UNROLL for (uint32_t key : keys)
                best = max(best, key);
            best = highest_of_warp(best);
            UNROLL for (int own = Most / 32 - 1; own >= 0; --own)
                if (keys[own] == best) lowest = ~expert(own);
            const uint32_t winner = ~highest_of_warp(lowest);
            UNROLL for (int own = 0; own < Most / 32; ++own)
                if (expert(own) == winner) keys[own] = 0;
            if (lane_index() == 0) experts[rank] = winner;
        }
    }

    // Fills `shares`, for the chosen.
    INLINE void weigh(const Routing& routing) {
        const float top = routing.scores[experts[0]];
        float total = 0.0f;
        NO_UNROLL for (int rank = lane_index(); rank < routing.used; rank += 32) {
            const float score = routing.scores[experts[rank]];
            const float weight = routing.bias ? sigmoid(score) : power_of_two((score - top) * kLog2E);
            shares[rank] = weight * (routing.scales ? routing.scales[experts[rank]] : 1.0f);
            total += weight;
        }
        const float scale = __fdividef(1.0f, sum_lanes<32>(total) + 1e-30f);  // Sigmoids can all vanish.
        NO_UNROLL for (int rank = lane_index(); rank < routing.used; rank += 32)
            shares[rank] *= scale;
    }
};
