// Correct CUDA for an IQ3_S codebook index, in the shape that nvcc 13.2.51 compiles wrongly for sm_100 and later at
// cicc O2 and O3: bytes picked out of 16-bit loads. The faulty PTX lacks the mask that isolates the low byte.
#pragma once

#include "kernel.cuh"

// The fault needs loads that the compiler knows to be read-only. Our kernels get their pointers inside a struct, where
// `__restrict__` is ignored, so the halves pass through a constant table that maps each to itself.
__device__ const uint16_t kHalves[65536] = {
#include "halves.inc"
};

INLINE uint32_t packed_entry(uint2 entries, uint32_t ninth_bits, int i) {
    const int2 packed = make_int2(kHalves[entries.x & 65535] | kHalves[entries.x >> 16] << 16,
                                  kHalves[entries.y & 65535] | kHalves[entries.y >> 16] << 16);
    return reinterpret_cast<const uint8_t*>(&packed)[i] | (ninth_bits << (8 - i) & 256);
}
