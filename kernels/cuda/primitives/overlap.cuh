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
