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
    uint4 keys[kMaxExperts / 4];  // Four experts' each. 0 once chosen, and past the last.
    int experts[kMaxExperts];     // The chosen, best first.
    float shares[kMaxExperts];

    INLINE void choose(const Routing& routing) {
        const int fours = divide_up(routing.experts, 4);
        NO_UNROLL for (int four = lane_index(); four < fours; four += 32) {
            uint32_t own[4];
            UNROLL for (int j = 0; j < 4; ++j) {
                const int i = min(4 * four + j, routing.experts - 1);
                const float score = routing.scores[i];
                own[j] = i == 4 * four + j ? ordered(routing.bias ? sigmoid(score) + routing.bias[i] : score) : 0;
            }
            keys[four] = {own[0], own[1], own[2], own[3]};
        }
        NO_UNROLL for (int rank = 0; rank < routing.used; ++rank) {
            uint32_t best = 0, at = 0;
            NO_UNROLL for (int four = lane_index(); four < fours; four += 32) {
                const uint4 loaded = keys[four];
                const uint32_t own[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
                UNROLL for (int j = 0; j < 4; ++j)
                    if (own[j] > best) best = own[j], at = 4 * four + j;
            }
            // Among equals, the lowest expert.
            const uint32_t winner = ~highest_of_warp(best == highest_of_warp(best) ? ~at : 0);
            if (lane_index() == winner / 4 % 32) reinterpret_cast<uint32_t*>(keys)[winner] = 0, experts[rank] = winner;
        }
        __syncwarp();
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
