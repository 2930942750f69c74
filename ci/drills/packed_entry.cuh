// Correct CUDA for an IQ3_S codebook index, in the shape that nvcc 13.2.51 compiles wrongly for sm_100 and later at
// cicc O2 and O3: eight bytes, packed from 16-bit loads, each joined with a ninth bit. The faulty PTX lacks the mask
// that isolates a low byte.
#pragma once

#include "kernel.cuh"

// The fault needs loads that the compiler knows to be read-only. Our kernels get their pointers inside a struct, where
// `__restrict__` is ignored, so the halves pass through a constant table that maps each to itself.
__device__ const uint16_t kHalves[65536] = {
#include "halves.inc"
};

// Index `n` of a block as the file has it.
INLINE uint32_t packed_entry(const uint8_t* block, int n) {
    const uint8_t* const low = block + 2 + n / 8 * 8;
    const auto half = [&](int i) { return kHalves[low[2 * i] | low[2 * i + 1] << 8]; };
    const int2 packed = make_int2(half(0) | half(1) << 16, half(2) | half(3) << 16);
    const int ninth_bits = block[66 + n / 8];
    uint32_t entries[8];
    UNROLL for (int i = 0; i < 8; ++i) {
        entries[i] = reinterpret_cast<const uint8_t*>(&packed)[i] | (ninth_bits << (8 - i) & 256);
    }
    return entries[n % 8];
}
