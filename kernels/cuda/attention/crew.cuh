// Warps that share out a head too wide for one warp's registers. They work for the same queries, each on its own part
// of the head. A block of eight warps has its crews' first members first, then their second members, and so on.
#pragma once

#include "primitives/warp.cuh"

template <int Warps>
struct Crew {
    static constexpr int kWarps = Warps, kCrews = 8 / Warps;

    static INLINE int index() { return warp_index() % kCrews; }
    static INLINE int member() { return Warps > 1 ? warp_index() / kCrews : 0; }

    // A barrier for all, after the crews have gone their own ways. compute-sanitizer's racecheck overlooks one at which
    // some warps waited while others still met.
    template <class All>
    static INLINE void rejoin() {
        All::sync();
        if (Warps > 1) All::sync();
    }

    // Replaces each of a lane's `Count` pairs by its sum over the members. All get the same bits, since they add the
    // same two halves.
    template <int Count, class Two>
    static INLINE void add_up(Two two) {
        if constexpr (Warps > 1) {
            __shared__ float2 board[kCrews * Warps][Count][32];
            const int warp = warp_index();
            UNROLL for (int i = 0; i < Count; ++i)
                board[warp][i][lane_index()] = {two(i)[0], two(i)[1]};
            meet<Warps>(warp % kCrews);
            UNROLL for (int i = 0; i < Count; ++i) {
                const auto of = [&](int other) { return board[warp ^ other * kCrews][i][lane_index()]; };
                two(i)[0] += of(1).x, two(i)[1] += of(1).y;
                if constexpr (Warps == 4) two(i)[0] += of(2).x + of(3).x, two(i)[1] += of(2).y + of(3).y;
            }
            meet<Warps>(warp % kCrews);
        }
    }
};
