// A barrier for the first blocks of a row of the grid, which must all be on the card at once.
#pragma once

#include "kernel.cuh"

// The arrivals at one barrier add up to 2^31, so the counter's top bit flips with the last, and it needs no reset.
struct GridBarrier {
    uint32_t* counter;

    // After a barrier of the block's own. Returns what `wait` needs.
    INLINE uint32_t arrive(uint32_t blocks = gridDim.x) const {
        uint32_t ticket = 0;
        if (threadIdx.x == 0) {
            const uint32_t share = blockIdx.x == 0 ? 0x80000000 - (blocks - 1) : 1;
#if __CUDA_ARCH__ >= 700
            asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(counter), "r"(share) : "memory");
#else
            __threadfence();
            ticket = atomicAdd(counter, share);
#endif
        }
        return ticket;
    }

    template <class Workers>
    INLINE void wait(uint32_t ticket) const {
        if (threadIdx.x == 0) {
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
        Workers::sync();
    }
};
