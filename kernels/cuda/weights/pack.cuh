// Repacks rows as the file has them into tiles. Grid: tiles of rows × tiles of columns.
//
// A slice past the last column keeps the zeros that it was allocated with, which every format decodes as zeros.
#pragma once

#include "primitives/overlap.cuh"
#include "weights/tile.cuh"

template <class Format>
struct Pack : Shape {
    static constexpr int kThreads = 32 * kSlices;
    static constexpr int kFileBytes = kTileRows * kTileColumns / Format::kBlockValues * Format::kBlockBytes;
    static_assert(100 * sizeof(Format) <= 107 * kFileBytes, "a tile must be nearly as small as its blocks in the file");

    // The upper and the lower eight rows of a tile may come from two matrices, as gate and up do.
    struct Arguments {
        Format* tiles;
        const uint8_t *upper, *lower;
        int upper_rows, lower_rows;
        int rows_per_tile;  // How far each of the two advances from tile to tile.
        uint32_t row_bytes, columns;
    };

    static INLINE void run(const Arguments& a) {
        take_turn();
        const int row = blockIdx.x * a.rows_per_tile + quad_index();
        const size_t offset = static_cast<size_t>(row) * a.row_bytes;
        const Source<Format> source = {row < a.upper_rows ? a.upper + offset : nullptr,
                                       row < a.lower_rows ? a.lower + offset : nullptr,
                                       blockIdx.y * kTileColumns + warp_index() * kSliceColumns, a.columns};
        if (source.first_column >= a.columns) return;
        a.tiles[static_cast<size_t>(blockIdx.x) * gridDim.y + blockIdx.y].pack(source);
    }
};
