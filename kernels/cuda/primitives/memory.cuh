// Moving bytes: streaming loads, prefetches, and a pipeline from global into shared memory.
#pragma once

#include "primitives/pair.cuh"
#include "primitives/warp.cuh"

INLINE uint32_t shared_address(const void* pointer) { return static_cast<uint32_t>(__cvta_generic_to_shared(pointer)); }

// For weights that one warp reads once.
INLINE uint4 load_streaming(const uint4* from) {
#if HAS_ASYNC_COPY
    uint4 words;
    asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(__cvta_generic_to_global(from)));
    return words;
#else
    return __ldg(from);
#endif
}

// A warp asks for `bytes` (a multiple of 16) to be brought into L2.
INLINE void prefetch(const void* from, int bytes) {
    const size_t address = __cvta_generic_to_global(from);
#if HAS_OVERLAP
    if (lane_index() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
    for (int at = 128 * lane_index(); at < bytes; at += 128 * 32) asm volatile("prefetch.global.L2 [%0];" ::"l"(address + at));
#endif
}

// Calls `use(i)` for each of `count` stages, once the block has copied that stage: each thread moves `Chunks` times
// 16 bytes from `from(i, chunk)` to `to(i, chunk)`. Copies run `Ahead` stages in front of their use.
template <int Chunks, int Ahead, class From, class To, class Use>
INLINE void pipeline(int count, From from, To to, Use use);

// The block copies `count` times 16 bytes. A barrier must follow.
template <int Threads>
INLINE void copy_to_shared(uint4* to, const uint4* from, int count);

#if HAS_ASYNC_COPY

INLINE void start_copy(uint4* to, const uint4* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

template <int Threads>
INLINE void copy_to_shared(uint4* to, const uint4* from, int count) {
    NO_UNROLL for (int i = threadIdx.x; i < count; i += Threads) start_copy(to + i, from + i);
    asm volatile("cp.async.wait_all;" ::: "memory");
}

template <int Chunks, int Ahead, class From, class To, class Use>
INLINE void pipeline(int count, From from, To to, Use use) {
    const auto start = [&](int stage) {
        if (stage < count) {
            UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) start_copy(to(stage, chunk), from(stage, chunk));
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    NO_UNROLL for (int stage = 0; stage < Ahead; ++stage) start(stage);
    NO_UNROLL for (int stage = 0; stage < count; ++stage) {
        asm volatile("cp.async.wait_group %0;" ::"n"(Ahead - 1) : "memory");
#if HAS_WARPGROUPS
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        __syncthreads();
        start(stage + Ahead);
        use(stage);
    }
}

#else

template <int Threads>
INLINE void copy_to_shared(uint4* to, const uint4* from, int count) {
    for (int i = threadIdx.x; i < count; i += Threads) to[i] = from[i];
}

// Copies pass through registers here, and so can widen halves, to every other pair, where `to` points at floats.
INLINE void land(uint4* to, uint4 halves) { *to = halves; }
INLINE void land(float2* to, uint4 halves) {
    to[0] = widen(halves.x), to[2] = widen(halves.y), to[4] = widen(halves.z), to[6] = widen(halves.w);
}

template <int Chunks, int Ahead, class From, class To, class Use>
INLINE void pipeline(int count, From from, To to, Use use) {
    static_assert(Ahead == 1, "registers hold one stage");
    UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) land(to(0, chunk), *from(0, chunk));
    NO_UNROLL for (int stage = 0; stage < count; ++stage) {
        __syncthreads();
        uint4 held[Chunks];
        UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) held[chunk] = *from(min(stage + 1, count - 1), chunk);
        use(stage);
        UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) land(to(stage + 1, chunk), held[chunk]);
    }
}

#endif
