// The kernels that each format gets. The host finds them by these names.
#pragma once

#include "weights/embed.cuh"
#include "weights/matmul.cuh"
#include "weights/matvec.cuh"
#include "weights/pack.cuh"

#define MATMUL_KERNEL(Format, Tokens, Warps, RowTiles, BlocksPerSm) \
    KERNEL(matmul_##Format##_##Tokens, Matmul<Format, Warps, RowTiles, Tokens, BlocksPerSm>)

#if HAS_WARPGROUPS
#define MATMUL_KERNELS(Format)         \
    MATMUL_KERNEL(Format, 16, 4, 1, 5) \
    MATMUL_KERNEL(Format, 64, 8, 1, 2) \
    MATMUL_KERNEL(Format, 128, 8, 2, 1)
#elif HAS_TENSOR_CORES
#define MATMUL_KERNELS(Format)         \
    MATMUL_KERNEL(Format, 16, 4, 1, 4) \
    MATMUL_KERNEL(Format, 64, 4, 2, 2) \
    MATMUL_KERNEL(Format, 128, 8, 2, 1)
#else
#define MATMUL_KERNELS(Format) MATMUL_KERNEL(Format, 16, 4, 2, 2)
#endif

#define FORMAT_KERNELS(Format)              \
    KERNEL(pack_##Format, Pack<Format>)     \
    KERNEL(embed_##Format, Embed<Format>)   \
    KERNEL(matvec_##Format, Matvec<Format>) \
    MATMUL_KERNELS(Format)
