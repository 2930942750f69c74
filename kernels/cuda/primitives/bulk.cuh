// Copies that the card's copy engine makes into shared memory, and the signals that tell of them.
#pragma once

#include "primitives/memory.cuh"

// Fires when enough threads have arrived and the bytes that they announced have landed, and then starts again.
struct Signal {
    uint64_t state;

    // `publish` and a barrier must follow.
    INLINE void expect(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    static INLINE void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

    INLINE void arrive(int count) {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
    }

    INLINE void announce(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }

    // For an even or an odd firing, counted from 0.
    INLINE bool has_fired(int parity) const {
        uint32_t fired;
        asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(fired)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return fired;
    }

    INLINE void wait(int parity) const {
        uint32_t fired;
        do {
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                         : "=r"(fired)
                         : "r"(shared_address(this)), "r"(parity)
                         : "memory");
        } while (!fired);
    }
};

// For bytes that are read once. L2 drops them first, and so keeps the activations and the code.
INLINE uint64_t read_once() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    return policy;
}

INLINE void stream_to_cache(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(__cvta_generic_to_global(from)),
                 "r"(bytes), "l"(read_once()));
}

// Takes as long as memory now needs to answer for this word.
INLINE void await_memory(const void* word) { __nanosleep(__ldcg(static_cast<const uint32_t*>(word)) & 1); }

INLINE void stream_to_shared(void* to, const void* from, int bytes, Signal& landed) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(shared_address(to)),
        "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(&landed)), "l"(read_once())
        : "memory");
}
