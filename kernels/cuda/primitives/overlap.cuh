// Lets a kernel start, and fetch its weights, while the one before it finishes (programmatic dependent launch).
//
// Every kernel waits before it releases its successor. So before its own wait, a kernel may read whatever was written
// two or more kernels back, and must write nothing.
#pragma once

#include "kernel.cuh"

INLINE void wait_for_predecessor() {
#if HAS_OVERLAP
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void release_successor() {
#if HAS_OVERLAP
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void take_turn() {
    wait_for_predecessor();
    release_successor();
}

// Where a block of work runs. Work that reaches its block, its shared memory and its turn through a site can also be a
// step of a chain (chain/site.cuh).
struct OwnLaunch {
    const uint3 block = blockIdx, grid = gridDim;

    template <class Shared>
    INLINE Shared& shared() const {
        __shared__ Shared memory;
        return memory;
    }

    INLINE void take_turn() const { ::take_turn(); }
};

// A sibling has its predecessor's input and an output of its own, so the two may run side by side. It waits only at
// its end, so that its successor finds both done.
struct Turn {
    uint32_t sibling;

    INLINE void begin() const {
        if (!sibling) wait_for_predecessor();
    }
    INLINE void end() const {
        if (sibling) wait_for_predecessor();
    }
};
