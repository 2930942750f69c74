// The softmax of the flash recurrence: scores arrive a few at a time, and what came before fades as the highest grows.
#pragma once

#include "primitives/tensor.cuh"

// Finite, so that a query that has seen no key yet makes no NaN.
constexpr float kNoScore = -1e30f;

// A query sees `window` positions, up to `last`.
INLINE bool is_hidden(int position, int last, uint32_t window) {
    return static_cast<uint32_t>(last - position) >= window;
}

// For scores as tensor cores leave them. A lane works for `Own` queries: the upper row of its quad, or both rows.
template <int Own>
struct Softmax {
    static constexpr int kOwn = Own, kQueries = 8 * Own;
    float highest[Own], total[Own] = {};

    INLINE Softmax() {
        UNROLL for (float& score : highest)
            score = kNoScore;
    }

    static INLINE int query_of(int i) { return quad_index() + 8 * i; }
    static INLINE bool leads_query() { return lane_in_quad() == 0; }

    // Takes in the scores of the positions from `first`, where `pair_at(n)` is how far on this lane's pair `n` lies.
    // Gives their powers, and the factors by which earlier ones fade.
    template <int Count, class PairAt>
    INLINE void weigh(float (&scores)[Count][4], int first, PairAt pair_at, const int (&last)[Own], int window,
                      uint32_t (&powers)[Own][Count], float (&fades)[Own]) {
        if (first + 8 * Count > last[0] + 1 || first <= last[Own - 1] - window) {
            UNROLL for (int n = 0; n < Count; ++n) {
                UNROLL for (int j = 0; j < 2 * Own; ++j) {
                    if (is_hidden(first + pair_at(n) + j % 2, last[j / 2], window)) scores[n][j] = minus_infinity();
                }
            }
        }
        UNROLL for (int i = 0; i < Own; ++i) {
            float top = highest[i];
            UNROLL for (auto& four : scores)
                top = fmaxf(top, fmaxf(four[2 * i], four[2 * i + 1]));
            top = max_lanes<4>(top);
            fades[i] = power_of_two(highest[i] - top);
            highest[i] = top;
            total[i] *= fades[i];
            UNROLL for (int n = 0; n < Count; ++n) {
                const float x = power_of_two(scores[n][2 * i] - top), y = power_of_two(scores[n][2 * i + 1] - top);
                total[i] += x + y;
                powers[i][n] = narrow(x, y);
            }
        }
    }

    // Far into a prompt the highest score seldom grows, and the sums can be left alone.
    static INLINE bool any_fades(const float (&fades)[Own]) {
        return Own == 1 || __any_sync(kAllLanes, fades[0] != 1.0f || fades[Own - 1] != 1.0f);
    }

    template <int Count>
    static INLINE void fade(float (&sums)[Count][4], const float (&fades)[Own]) {
        UNROLL for (auto& four : sums) {
            UNROLL for (int j = 0; j < 4; ++j)
                four[j] *= fades[j / 2 % Own];
        }
    }

    INLINE void finish() {
        UNROLL for (float& sum : total)
            sum = sum_lanes<4>(sum);
    }
};
