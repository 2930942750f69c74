// A matrix times one token, at the speed of memory. Grid: a few blocks for each SM × experts.
//
// A block takes a run of whole rows of tiles. Its warps share out that run's items (a tile, or half of a large one),
// leave 16 sums for each in shared memory, and add those up at the end. So the loop has no barrier, and the order of
// additions is fixed.
#pragma once

#include "activations.cuh"
#include "primitives/overlap.cuh"
#include "routing.cuh"
#include "weights/dot.cuh"
#include "weights/supply.cuh"

template <class Format>
struct Matvec : Shape {
    // Two blocks fit an SM, so that the next kernel can fetch weights while this one runs.
    static constexpr int kThreads = 512, kBlocksPerSm = HAS_TENSOR_CORES ? 2 : 1;
    static constexpr int kSharedBytes = SHARED_LIMIT - (8 << 10) - larger(2 << 10, Format::kTableBytes);
    static constexpr int kItemsPerTile = sizeof(Format) > 5000 ? 2 : 1, kItemColumns = kTileColumns / kItemsPerTile;
    using Item = DotItem<Format, kSlices / kItemsPerTile>;
    static constexpr int kItemBytes = sizeof(Format) / kItemsPerTile, kWorkers = Supply<kItemBytes>::kWorkers;
    static constexpr int kRows = Supply<kItemBytes>::kChunkBytes, kTokens = kItemsPerTile;  // For the host.
    using Workers = Team<32 * kWorkers>;

    enum Ending : int {
        kStore,  // As f32.
        kAdd,    // To the residual stream.
        kGated,  // Each tile's upper rows gate its lower ones, into activations.
    };

    struct Arguments {
        const Format* tiles;
        const void* input;  // Floats if there is a norm, and else activations.
        void* output;
        const float* bias;
        Routing routing;
        Norm norm;
        Activation activation;
        int row_tiles, column_tiles;
        Ending ending;
        int input_stride;   // In 16 bytes, between heads.
        int parts;          // The experts whose results a block sums, each with its own row of input: 1 or `used`.
        int output_stride;  // Between experts that are not summed.
        Turn turn;
        int ring_at, ring_slots;  // In shared memory.
        int in_flight, lead;
    };

    static INLINE void run(const Arguments& a) {
        __shared__ Choice choice;
        const int first_tile = a.row_tiles * blockIdx.x / gridDim.x;
        const int tile_count = a.row_tiles * (blockIdx.x + 1) / gridDim.x - first_tile;
        const SmallDivisor per_row(a.column_tiles * kItemsPerTile), per_part(tile_count * per_row.divisor);
        const int items = a.parts * per_part.divisor, columns = a.column_tiles * kTileColumns;
        Half* const input = dynamic_shared<Half>();
        float* const input_sums = reinterpret_cast<float*>(input + a.parts * columns);
        float2* const sums = reinterpret_cast<float2*>(input_sums + a.parts * columns / 16);
        Supply<kItemBytes> supply(dynamic_shared<uint8_t>() + a.ring_at, a.ring_slots, items);

        load_tables<Format>();
        // A normed input comes straight after the router. Any other leaves a kernel between, so the scores are there.
        const bool weighs = a.routing.scores && !a.norm.weight;
        if (a.routing.scores && !weighs) a.turn.begin();
        if (a.routing.scores) choice.choose(a.routing);
        else choice.choose_only(blockIdx.y);
        if (weighs) choice.weigh(a.routing);

        const auto locate = [&](int item) {
            const int expert = choice.experts[blockIdx.y + per_part.quotient(item)];
            const Format* const first = a.tiles + (expert * a.row_tiles + first_tile) * a.column_tiles;
            return reinterpret_cast<const uint8_t*>(first) + per_part.remainder(item) * kItemBytes;
        };
        Item weights;
        if (!supply.start(weights, items, per_part.divisor, locate, a.turn, a.in_flight, a.lead)) return;
        if (a.norm.weight && blockIdx.x == 0 && warp_index() == 0) prefetch(a.norm.weight, columns * sizeof(float));
        a.turn.begin();
        if (a.norm.weight) normalize_input(a, input, reinterpret_cast<float4*>(sums));
        else copy_input(a, input);
        Workers::sync();
        Item::template sum_input<Workers>(input, a.parts * columns, input_sums);

        NO_UNROLL for (int item = warp_index(); item < items; item += kWorkers) {
            supply.take(weights, item);
            const int column = per_part.quotient(item) * columns + per_row.remainder(item) * kItemColumns;
            const float2 rows = weights.dot(input + column, input_sums + column / 16);
            if (lane_in_quad() == 0) sums[8 * item + quad_index()] = rows;
            supply.move_on(weights, item, items, locate);
        }
        Workers::sync();

        NO_UNROLL for (int tile = warp_index(); tile < tile_count; tile += kWorkers) {
            float upper = 0.0f, lower = 0.0f;
            NO_UNROLL for (int part = 0; part < a.parts; ++part) {
                const float share = weighs ? choice.shares[part] : 1.0f;
                const float2* const row = sums + 8 * (part * per_part.divisor + tile * per_row.divisor) + quad_index();
#pragma unroll 4
                for (int i = lane_in_quad(); i < per_row.divisor; i += 4) {
                    upper += share * row[8 * i].x, lower += share * row[8 * i].y;
                }
            }
            NO_UNROLL for (int part = lane_in_quad(); a.bias && part < a.parts; part += 4) {
                const float* const bias = a.bias + (choice.experts[blockIdx.y + part] * a.row_tiles + first_tile + tile) * kTileRows;
                const float share = weighs ? choice.shares[part] : 1.0f;
                upper += share * bias[quad_index()], lower += share * bias[quad_index() + 8];
            }
            finish(a, first_tile + tile, sum_lanes<4>(upper), sum_lanes<4>(lower));
        }
        a.turn.end();
    }

    // `stash` keeps the weighted values in f32 until their scale is known.
    static INLINE void normalize_input(const Arguments& a, Half* input, float4* stash) {
        const int count = a.column_tiles * kTileColumns / 4;
        float total = 0.0f;
        constexpr int kAtOnce = HAS_OVERLAP ? 3 : 2;
        NO_UNROLL for (int first = threadIdx.x; first < count; first += kAtOnce * Workers::kThreads) {
            float4 values[kAtOnce], weights[kAtOnce];
            UNROLL for (int j = 0; j < kAtOnce; ++j) {
                const int i = first + j * Workers::kThreads;
                values[j] = i < count ? static_cast<const float4*>(a.input)[blockIdx.y * a.input_stride + i] : float4{};
                weights[j] = i < count ? reinterpret_cast<const float4*>(a.norm.weight)[i] : float4{};
            }
            UNROLL for (int j = 0; j < kAtOnce; ++j) {
                const int i = first + j * Workers::kThreads;
                total += squares(values[j]);
                if (i < count) stash[i] = values[j] * weights[j];
            }
        }
        const float scale = a.norm.scale(Workers::sum(total));
        NO_UNROLL for (int i = threadIdx.x; i < count; i += Workers::kThreads) store_activations(input, 4 * i, stash[i], scale);
    }

    static INLINE void copy_input(const Arguments& a, Half* input) {
        copy_to_shared<Workers::kThreads>(reinterpret_cast<uint4*>(input), static_cast<const uint4*>(a.input) + blockIdx.y * a.input_stride,
                                 a.parts * a.column_tiles * kTileColumns / 8);
    }

    static INLINE void finish(const Arguments& a, int tile, float upper, float lower) {
        const int offset = blockIdx.y * a.output_stride;
        if (a.ending == kGated) {
            if (lane_in_quad() > 0) return;
            store_activation(static_cast<Half*>(a.output) + offset, 8 * tile + quad_index(), a.activation(upper, lower));
        } else if (lane_in_quad() < 2) {
            const int row = kTileRows * tile + quad_index() + 8 * lane_in_quad();
            const float value = lane_in_quad() ? lower : upper;
            float* const out = static_cast<float*>(a.output) + offset + row;
            // No other thread adds here. The atomic only spares the wait for a load.
            if (a.ending == kAdd) atomicAdd(out, value);
            else *out = value;
        }
    }
};
