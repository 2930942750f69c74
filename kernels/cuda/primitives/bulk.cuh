// Copies that the card's copy engine makes into shared memory, and the signals that tell of them.
#pragma once

#include "primitives/memory.cuh"

#if HAS_OVERLAP

// Fires once, when enough threads have arrived and the bytes that they announced have landed.
struct Signal {
    uint64_t state;

    // `publish` and a barrier must follow.
    INLINE void expect(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    static INLINE void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

    INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    INLINE void announce(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    INLINE void wait() const {
        uint32_t fired;
        do {
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p;}"
                         : "=r"(fired)
                         : "r"(shared_address(this))
                         : "memory");
        } while (!fired);
    }
};

// For bytes that are read once. L2 drops them first, and so keeps the activations and the code.
INLINE void stream_to_shared(void* to, const void* from, int bytes, Signal& landed) {
    uint64_t policy;
#ifdef NOEVICT
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
#else
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
#endif
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
                 : "memory");
}

#endif
