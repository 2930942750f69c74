// Moving bytes: streaming loads, prefetches, and a pipeline from global into shared memory.
#pragma once

#include "primitives/pair.cuh"
#include "primitives/warp.cuh"

INLINE uint32_t shared_address(const void* pointer) { return static_cast<uint32_t>(__cvta_generic_to_shared(pointer)); }

template <class T>
INLINE T* at_shared_address(uint32_t address) {
    return static_cast<T*>(__cvta_shared_to_generic(address));
}

// A warp asks for `bytes` (a multiple of 16) of one tensor to be brought into L2.
INLINE void prefetch(const void* from, int bytes) {
    const size_t address = __cvta_generic_to_global(from);
#if HAS_OVERLAP
    if (lane_index() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#else
    NO_UNROLL for (int at = 128 * lane_index(); at < bytes; at += 128 * 32)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(address + at));
#endif
}

// No other thread adds there. The atomic only spares the wait for a load.
INLINE void store_or_add(float* to, float value, bool adds) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %2, 0; @p red.global.add.f32 [%0], %1; @!p st.global.f32 [%0], %1;}" ::"l"(
            __cvta_generic_to_global(to)),
        "f"(value), "r"(uint32_t{adds}));
}

// Where 16 bytes come from. If they are not `needed`, zeros may take their place, which spares L2.
struct Origin {
    const uint4* at;
    bool needed;

    INLINE Origin(const uint4* from, bool is_needed = true) : at(from), needed(is_needed) {}
};

// Calls `use(i, go_on)` for each of `count` stages, once this thread has copied its share of that stage: it moves
// `Chunks` times 16 bytes from `from(i, chunk)` to `to(i, chunk)`, and starts whatever else `also(i)` fetches. Copies
// run `Ahead` stages in front. `use` begins with a barrier, and later calls `go_on()` to start the next of them.
template <int Chunks, int Ahead, class From, class To, class Also, class Use>
INLINE void pipeline(int count, From from, To to, Also also, Use use);

#if HAS_ASYNC_COPY

INLINE void start_copy(uint4* to, Origin from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from.at)), "r"(from.needed ? 16 : 0)
                 : "memory");
}

INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int Chunks, int Ahead, class From, class To, class Also, class Use>
INLINE void pipeline(int count, From from, To to, Also also, Use use) {
    const auto start = [&](int stage) {
        if (stage < count) {
            UNROLL for (int chunk = 0; chunk < Chunks; ++chunk)
                start_copy(to(stage, chunk), from(stage, chunk));
            also(stage);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
    NO_UNROLL for (int stage = 0; stage < Ahead; ++stage)
        start(stage);
    NO_UNROLL for (int stage = 0; stage < count; ++stage) {
        asm volatile("cp.async.wait_group %0;" ::"n"(Ahead - 1) : "memory");
        use(stage, [&] { start(stage + Ahead); });
    }
}

#else

// Copies pass through registers here, and so can widen halves, to every other pair, where `to` points at floats.
INLINE void land(uint4* to, uint4 halves) { *to = halves; }
INLINE void land(float2* to, uint4 halves) {
    to[0] = widen(halves.x), to[2] = widen(halves.y), to[4] = widen(halves.z), to[6] = widen(halves.w);
}

template <int Chunks, int Ahead, class From, class To, class Also, class Use>
INLINE void pipeline(int count, From from, To to, Also also, Use use) {
    static_assert(Ahead == 1, "registers hold one stage");
    also(0);
    UNROLL for (int chunk = 0; chunk < Chunks; ++chunk)
        land(to(0, chunk), *Origin(from(0, chunk)).at);
    NO_UNROLL for (int stage = 0; stage < count; ++stage) {
        const int next = min(stage + 1, count - 1);
        uint4 held[Chunks];
        use(stage, [&] {
            UNROLL for (int chunk = 0; chunk < Chunks; ++chunk)
                held[chunk] = *Origin(from(next, chunk)).at;
            also(next);
        });
        UNROLL for (int chunk = 0; chunk < Chunks; ++chunk)
            land(to(stage + 1, chunk), held[chunk]);
    }
}

#endif
