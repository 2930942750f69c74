// The kernels that each format gets. The host finds them by these names.
#pragma once

#include "weights/embed.cuh"
#include "weights/matmul.cuh"
#include "weights/matvec.cuh"
#include "weights/pack.cuh"

#define MATMUL_KERNEL(Format, Tokens, Warps, RowTiles, BlocksPerSm) \
    KERNEL(matmul_##Format##_##Tokens, Matmul<Format, Warps, RowTiles, Tokens, BlocksPerSm>)

#if HAS_WARPGROUPS
#define MATMUL_KERNELS(Format)          \
    MATMUL_KERNEL(Format, 16, 4, 1, 5)  \
    MATMUL_KERNEL(Format, 64, 8, 1, 2)  \
    MATMUL_KERNEL(Format, 128, 8, 2, 1) \
    MATMUL_KERNEL(Format, 256, 8, 1, 1)
#elif HAS_TENSOR_CORES
#define MATMUL_KERNELS(Format)         \
    MATMUL_KERNEL(Format, 16, 4, 1, 4) \
    MATMUL_KERNEL(Format, 64, 4, 2, 2) \
    MATMUL_KERNEL(Format, 128, 8, 2, 1)
#else
#define MATMUL_KERNELS(Format) MATMUL_KERNEL(Format, 16, 4, 2, 2)
#endif

// A chain is one kernel for all formats.
#if HAS_CHAINS
#define MATVEC_KERNEL(Format)
#else
#define MATVEC_KERNEL(Format) KERNEL(matvec_##Format, Matvec<Format>)
#endif

#define FORMAT_KERNELS(Format)                            \
    CONSTANT(tile_bytes_##Format, sizeof(Format))         \
    CONSTANT(tile_items_##Format, Item<Format>::kPerTile) \
    KERNEL(pack_##Format, Pack<Format>)                   \
    KERNEL(embed_##Format, Embed<Format>)                 \
    MATVEC_KERNEL(Format)                                 \
    MATMUL_KERNELS(Format)
