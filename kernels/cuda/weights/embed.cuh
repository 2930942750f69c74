// Starts a chunk: decodes each token's row into the residual stream, and brings its place over from the host.
// Grid: tokens × tiles of columns.
#pragma once

#include "primitives/overlap.cuh"
#include "weights/tile.cuh"

template <class Format>
struct Embed : Shape {
    static constexpr int kThreads = 32 * kSlices;

    struct Token {
        Place place;
        uint32_t id, padding;
    };

    struct Arguments {
        const Format* tiles;
        const Token* tokens;
        Place* places;
        float* residual;
    };

    static INLINE void run(const Arguments& a) {
        load_tables<Format, kThreads>();
        take_turn();
        __syncthreads();
        const Token token = a.tokens[blockIdx.x];
        if (blockIdx.y == 0 && threadIdx.x == 0) a.places[blockIdx.x] = token.place;

        const Format& tile = a.tiles[static_cast<size_t>(token.id / kTileRows) * gridDim.y + blockIdx.y];
        const auto slice = Format::load(tile, tile.parts[warp_index()]);
        float* const out = a.residual + (static_cast<size_t>(blockIdx.x) * gridDim.y + blockIdx.y) * kTileColumns +
                           warp_index() * kSliceColumns;
        UNROLL for (int pair = 0; pair < 4 * kSteps; ++pair) {
            const float2 values = Format::decode(slice, pair).floats();
            if (quad_index() + pair % 2 * 8 == token.id % kTileRows) {
                *reinterpret_cast<float2*>(out + column_of(pair, 0)) = values;
            }
        }
    }
};
