// Brings a warp's rows of tiles to it, slice by slice, as part of a `pipeline`: through shared memory where copies
// are asynchronous, and else one slice ahead in registers.
#pragma once

#include "weights/tile.cuh"

template <class Format, int RowTiles>
struct Feed {
    using Part = typename Format::Part;

    struct Staged : Format::Head {
        Part part;
    };
    static constexpr int kStageBytes = HAS_ASYNC_COPY ? RowTiles * sizeof(Staged) : 0;

    const Format* rows[RowTiles];
    Staged* stages;
    typename Format::Slice held[RowTiles];

    // The warp's stages start at stage `first` of `shared`. `row(i)` is the first tile of each of its rows.
    template <class Row>
    INLINE Feed(void* shared, int first, Row row) : stages(static_cast<Staged*>(shared) + first * RowTiles) {
        UNROLL for (int i = 0; i < RowTiles; ++i)
            rows[i] = row(i);
    }

    // Asks for some slices early.
    INLINE void ask_for(uint32_t first, uint32_t end) const {
        const int tiles = divide_up(end, kSlices) - first / kSlices;
        UNROLL for (const Format* row : rows)
            prefetch(row + first / kSlices, tiles * sizeof(Format));
    }

#if HAS_ASYNC_COPY
    INLINE void fetch(uint32_t slice, int stage) {
        constexpr uint32_t kChunks = sizeof(Staged) / 16, kPartChunks = sizeof(Part) / 16,
                           kTileChunks = sizeof(Format) / 16;
        UNROLL for (uint32_t first = 0; first < kChunks; first += 32) {
            const uint32_t chunk = first + lane_index();
            const bool in_part = chunk + kPartChunks >= kChunks;
            const uint32_t from = slice / kSlices * kTileChunks + chunk + (in_part ? slice % kSlices * kPartChunks : 0);
            UNROLL for (int i = 0; i < RowTiles; ++i) {
                uint4* const to = reinterpret_cast<uint4*>(stages + stage * RowTiles + i) + chunk;
                if (chunk < kChunks) start_copy(to, reinterpret_cast<const uint4*>(rows[i]) + from);
            }
        }
    }

    INLINE typename Format::Slice take(int tile, int stage) const {
        const Staged& staged = stages[stage * RowTiles + tile];
        return Format::load(staged, staged.part);
    }
#else
    INLINE void fetch(uint32_t slice, int) {
        UNROLL for (int i = 0; i < RowTiles; ++i) {
            const Format& tile = rows[i][slice / kSlices];
            held[i] = Format::load(tile, tile.parts[slice % kSlices]);
        }
    }

    INLINE typename Format::Slice take(int tile, int) const { return held[tile]; }
#endif
};
