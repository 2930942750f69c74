// A barrier for some blocks, which must all be on the card at once. One thread of each takes part, after a barrier of
// the block's own and before another.
#pragma once

#include "kernel.cuh"

// The arrivals at one barrier add up to 2^31, so the counter's top bit flips with the last, and it needs no reset.
struct GridBarrier {
    uint32_t* counter;

    // Returns what `wait` needs.
    INLINE uint32_t arrive(uint32_t block, uint32_t blocks) const {
        const uint32_t share = block == 0 ? 0x80000000 - (blocks - 1) : 1;
#if __CUDA_ARCH__ >= 700
        uint32_t ticket;
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(counter), "r"(share) : "memory");
        return ticket;
#else
        __threadfence();
        return atomicAdd(counter, share);
#endif
    }

    INLINE void wait(uint32_t ticket) const {
        uint32_t now;
        do {
#if __CUDA_ARCH__ >= 700
            asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
#else
            now = *static_cast<volatile uint32_t*>(counter);
            __threadfence();
#endif
        } while ((now ^ ticket) >> 31 == 0);
    }
};
