// The kernels that each format gets. The host finds them by these names.
#pragma once

#include "weights/embed.cuh"
#include "weights/matmul.cuh"
#include "weights/matvec.cuh"
#include "weights/pack.cuh"

// Matmul's parameters are its warps, each warp's tiles of rows, and its tokens.
#if HAS_TENSOR_CORES
#define MATMUL_KERNELS(Format)                             \
    KERNEL(matmul_##Format##_16, Matmul<Format, 4, 1, 16>) \
    KERNEL(matmul_##Format##_64, Matmul<Format, 4, 2, 64>) \
    KERNEL(matmul_##Format##_128, Matmul<Format, 8, 2, 128>)
#else
#define MATMUL_KERNELS(Format) KERNEL(matmul_##Format##_16, Matmul<Format, 4, 2, 16>)
#endif

#define FORMAT_KERNELS(Format)              \
    KERNEL(pack_##Format, Pack<Format>)     \
    KERNEL(embed_##Format, Embed<Format>)   \
    KERNEL(matvec_##Format, Matvec<Format>) \
    MATMUL_KERNELS(Format)
