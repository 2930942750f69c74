// Neighbouring warps that share out a head too wide for one warp's registers. Each takes an equal run of its values.
#pragma once

#include "primitives/warp.cuh"

template <int Warps>
struct Crew {
    static constexpr int kWarps = Warps, kBlockWarps = 8;

    static INLINE int index() { return warp_index() / Warps; }
    static INLINE int member() { return Warps > 1 ? warp_index() % Warps : 0; }

    // Replaces each of a lane's `Count` pairs by its sum over the members. All get the same bits.
    template <int Count, class Two>
    static INLINE void add_up(Two two) {
        if constexpr (Warps > 1) {
            __shared__ float2 board[kBlockWarps][Count][32];
            UNROLL for (int i = 0; i < Count; ++i) board[threadIdx.x / 32][i][lane_index()] = {two(i)[0], two(i)[1]};
            const int crew = index();
            meet<Warps>(crew);
            UNROLL for (int i = 0; i < Count; ++i) {
                float2 sum = board[crew * Warps][i][lane_index()];
                UNROLL for (int other = 1; other < Warps; ++other) {
                    const float2 term = board[crew * Warps + other][i][lane_index()];
                    sum.x += term.x, sum.y += term.y;
                }
                two(i)[0] = sum.x, two(i)[1] = sum.y;
            }
            meet<Warps>(crew);
        }
    }
};
