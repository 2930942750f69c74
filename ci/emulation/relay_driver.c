// The guest's libcuda.so.1. The builder defines FUNCTIONS as RELAY(name) for each function of the simulator.

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "relay.h"

enum { CUDA_SUCCESS = 0, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_STUB_LIBRARY = 34 };

static uint32_t relay(struct call call) {
    syscall(RELAY_SYSTEM_CALL, &call);
    if (call.result == CUDA_SUCCESS && strcmp(call.function, "cuMemHostAlloc") == 0) {
        // QEMU keeps system calls, such as a read of weights, out of pages that the guest did not map itself.
        void* pages = *(void**)call.arguments[0];
        int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
        if (mmap(pages, call.arguments[1], PROT_READ | PROT_WRITE, flags, -1, 0) != pages) {
            return CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    return call.result;
}

#define RELAY(name)                                                                                        \
    uint32_t name(PARAMETERS) {                                                                            \
        return relay((struct call){#name, {a, b, c, d, e, f, g, h, i, j, k, l}, CUDA_ERROR_STUB_LIBRARY}); \
    }

FUNCTIONS
