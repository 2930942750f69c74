// A thread's place in its warp, and sums across threads.
#pragma once

#include "kernel.cuh"

constexpr uint32_t kAllLanes = 0xffffffff;

INLINE int lane_index() { return threadIdx.x % 32; }

// The shuffle shows the compiler that all lanes agree, which moves address arithmetic off the vector units.
INLINE int warp_index() {
    const uint32_t warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    __builtin_assume(warp < 32);  // Or dividing it would allow for a sign.
    return warp;
}

// Tensor cores see a warp as eight quads of four lanes. A quad holds the rows `quad` and `quad + 8` of a fragment.
INLINE int quad_index() { return threadIdx.x % 32 / 4; }
INLINE int lane_in_quad() { return threadIdx.x % 4; }

// Over each aligned run of `Lanes` lanes, all of which get the result.
template <int Lanes>
INLINE float sum_lanes(float value) {
    UNROLL for (int gap = 1; gap < Lanes; gap *= 2)
        value += __shfl_xor_sync(kAllLanes, value, gap);
    return value;
}

template <class T>
INLINE T from_lane(T value, uint32_t lane) {
    return __shfl_sync(kAllLanes, value, lane);
}

template <int Lanes>
INLINE float max_lanes(float value) {
    UNROLL for (int gap = 1; gap < Lanes; gap *= 2)
        value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, gap));
    return value;
}

// Of two sums that this lane and the one `gap` away both have terms of, each finishes one: the later lane the second.
INLINE float trade(float first, float second, int gap) {
    const bool later = threadIdx.x & gap;
    return (later ? second : first) + __shfl_xor_sync(kAllLanes, later ? first : second, gap);
}

// A barrier for the `Warps` warps that give the same small number.
template <int Warps>
INLINE void meet(int number) {
    asm volatile("bar.sync %0, %1;" ::"r"(number + 2), "n"(32 * Warps) : "memory");
}

INLINE uint32_t highest_of_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return __reduce_max_sync(kAllLanes, value);
#else
    UNROLL for (int gap = 1; gap < 32; gap *= 2)
        value = max(value, __shfl_xor_sync(kAllLanes, value, gap));
    return value;
#endif
}

// Four warps at a time change how many registers each of their threads has, where the architecture can.
template <int Registers, bool More>
INLINE void keep_registers() {
#if HAS_WARPGROUPS
    if (More) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
    else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
#endif
}

// The first warps of a block.
template <int Threads>
struct Team {
    static constexpr int kThreads = Threads;

    static INLINE void sync() { asm volatile("bar.sync 1, %0;" ::"n"(Threads) : "memory"); }

    // A barrier that counts the threads for which something holds.
    static INLINE uint32_t count(bool holds) {
        uint32_t total;
        asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.popc.u32 %0, 1, %2, p;}"
                     : "=r"(total)
                     : "r"(uint32_t{holds}), "n"(Threads)
                     : "memory");
        return total;
    }

    // A barrier must come between two of these.
    static INLINE float sum(float value) {
        __shared__ float sums[Threads / 32];
        value = sum_lanes<32>(value);
        if (lane_index() == 0) sums[threadIdx.x / 32] = value;
        sync();
        return sum_lanes<32>(lane_index() < Threads / 32 ? sums[lane_index()] : 0.0f);
    }
};
