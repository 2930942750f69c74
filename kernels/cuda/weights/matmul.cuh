// A matrix times many tokens. Grid: blocks of tokens × blocks of rows × splits of the columns.
//
// Each warp has rows of its own, which it decodes in registers, and all share the activations. Each split stores its
// own sums, which whoever reads them adds up.
#pragma once

#include "activations.cuh"
#include "primitives/overlap.cuh"
#include "weights/feed.cuh"
#include "weights/product.cuh"

template <class Format, int Warps, int RowTiles, int Tokens, int BlocksPerSm>
struct Matmul : Shape {
    using Sums = Product<RowTiles, Tokens>;
    using Rows = Feed<Format, RowTiles>;
    using Stage = typename Sums::Stage;
    static constexpr int kThreads = 32 * Warps, kRows = Warps * RowTiles * kTileRows, kTokens = Tokens;
    static constexpr int kBlocksPerSm = BlocksPerSm, kChunks = Tokens * 8 / kThreads;

    // As many stages as fit, since few tokens need many bytes of weights in flight.
    static constexpr int kAlignment = 1024, kStageBytes = sizeof(Stage) + Warps * Rows::kStageBytes;
    static constexpr int kFitting =
        (SHARED_LIMIT / BlocksPerSm - kAlignment - 2048 - Format::kTableBytes) / kStageBytes;
    static constexpr int kAhead =
        HAS_ASYNC_COPY ? larger(1, smaller(kFitting - Sums::kStagesInUse, Tokens < 128 ? 6 : 2)) : 1;
    static constexpr int kStages = kAhead + Sums::kStagesInUse, kSharedBytes = kStages * kStageBytes + kAlignment;

    struct Arguments {
        const Format* tiles;
        const Half* input;
        void* output;  // As the ending has it.
        const float* bias;
        // For a stack of experts: each block's expert or else -1, and its tokens' rows of output or else kAbsent.
        const int *block_experts, *block_rows;
        Activation activation;
        int row_tiles, column_tiles, slices;
        int tokens;
        int outputs_per_input;  // How many rows of output share a row of input.
        int output_stride, split_stride;
        Ending ending;
        Turn turn;
        int heads;  // Of a stack that has no router: each token has a row of input and of output for each.
    };

    static INLINE void run(const Arguments& a) {
        __shared__ int output_rows[Tokens];
        uint8_t* const shared = dynamic_shared<uint8_t>();
        Stage* const stages = reinterpret_cast<Stage*>(shared + (0 - shared_address(shared)) % kAlignment);
        const int first = a.slices * blockIdx.z / gridDim.z, end = a.slices * (blockIdx.z + 1) / gridDim.z;
        __builtin_assume(first >= 0);
        const int first_tile = (blockIdx.y * Warps + warp_index()) * RowTiles;

        load_tables<Format, kThreads>();
        if (a.block_experts) a.turn.begin();
        const int expert = a.block_experts ? a.block_experts[blockIdx.x] : blockIdx.x % a.heads;
        if (expert < 0) return a.turn.end();

        // Rows past the matrix's end repeat its last.
        Rows rows(stages + kStages, warp_index() * kStages, [&](int i) {
            return a.tiles + (expert * a.row_tiles + min(first_tile + i, a.row_tiles - 1)) * a.column_tiles;
        });
        rows.ask_for(first, min(end, first + 2 * kSlices));
        a.turn.begin();
        release_successor();

        if (threadIdx.x < Tokens) {
            const int token = blockIdx.x / a.heads * Tokens + threadIdx.x;
            output_rows[threadIdx.x] = a.block_rows       ? a.block_rows[token]
                                       : token < a.tokens ? token * a.heads + expert
                                                          : kAbsent;
        }
        __syncthreads();
        const auto token_of = [](int chunk) -> int { return (chunk * kThreads + threadIdx.x) / 8; };
        uint32_t sources[kChunks];
        bool needed[kChunks];
        UNROLL for (int chunk = 0; chunk < kChunks; ++chunk) {
            const uint32_t row = static_cast<uint32_t>(max(output_rows[token_of(chunk)], 0)) / a.outputs_per_input;
            needed[chunk] = output_rows[token_of(chunk)] != kAbsent;
            sources[chunk] = (row * a.column_tiles * kSlices + first) * 8 + threadIdx.x % 8;
        }

        Sums product;
        pipeline<kChunks, kAhead>(
            end - first,
            [&](uint32_t i, int chunk) {
                return Origin(reinterpret_cast<const uint4*>(a.input) + (sources[chunk] + 8 * i), needed[chunk]);
            },
            [&](uint32_t i, int chunk) {
                return Sums::destination(stages[i % kStages], token_of(chunk), threadIdx.x % 8);
            },
            [&](uint32_t i) { rows.fetch(first + i, i % kStages); },
            [&](uint32_t i, auto go_on) {
                Sums::await_stage();
                typename Format::Slice slices[RowTiles];
                UNROLL for (int tile = 0; tile < RowTiles; ++tile)
                    slices[tile] = rows.take(tile, i % kStages);
                UNROLL for (int step = 0; step < kSteps; ++step) {
                    if (step == Sums::kIdleStep) go_on();
                    Fragment weights[RowTiles];
                    UNROLL for (int tile = 0; tile < RowTiles; ++tile)
                        weights[tile] = decode_step<Format>(slices[tile], step);
                    product.add(weights, stages[i % kStages], step);
                }
            });
        product.finish();
        if (first_tile < a.row_tiles) {
            if (a.bias && blockIdx.z == 0) add_bias(a, product, expert, first_tile);
            if (a.ending == kGated) store_gated(a, product, first_tile, output_rows);
            else store(a, product, first_tile, output_rows);
        }
        a.turn.end();
    }

    static INLINE void add_bias(const Arguments& a, Sums& product, int expert, int first_tile) {
        UNROLL for (int tile = 0; tile < RowTiles; ++tile) {
            const float* const bias =
                a.bias + (expert * a.row_tiles + min(first_tile + tile, a.row_tiles - 1)) * kTileRows;
            const float rows[2] = {bias[quad_index()], bias[quad_index() + 8]};
            UNROLL for (auto& four : product.sums[tile]) {
                UNROLL for (int i = 0; i < 4; ++i)
                    four[i] += rows[i / 2];
            }
        }
    }

    // Calls `put(start of the token's output, tile, upper row's sum, lower row's sum)` for all that a lane holds.
    template <class Element, class Put>
    static INLINE void for_each(const Arguments& a, const Sums& product, const int* output_rows, Element* output,
                                Put put) {
        UNROLL for (int n = 0; n < Tokens / 8; ++n) {
            UNROLL for (int i = 0; i < 2; ++i) {
                const int row = output_rows[8 * n + 2 * lane_in_quad() + i];
                if (row == kAbsent) continue;
                UNROLL for (int tile = 0; tile < RowTiles; ++tile) {
                    put(output + static_cast<int64_t>(row) * a.output_stride, tile, product.sums[tile][n][i],
                        product.sums[tile][n][2 + i]);
                }
            }
        }
    }

    // A tile past the matrix's end lands in the padding of the row, where anything finite will do.
    static INLINE void store_gated(const Arguments& a, const Sums& product, int first_tile, const int* output_rows) {
        for_each(a, product, output_rows, static_cast<Half*>(a.output), [&](Half* out, int tile, float gate, float up) {
            store_activation(out, 8 * (first_tile + tile) + quad_index(), a.activation(gate, up));
        });
    }

    static INLINE void store(const Arguments& a, const Sums& product, int first_tile, const int* output_rows) {
        const int first_row = first_tile * kTileRows + quad_index();
        float* const output =
            static_cast<float*>(a.output) + static_cast<int64_t>(blockIdx.z) * a.split_stride + first_row;
        for_each(a, product, output_rows, output, [&](float* out, int tile, float upper, float lower) {
            if (tile > 0 && first_tile + tile >= a.row_tiles) return;
            store_or_add(out + kTileRows * tile, upper, a.ending == kAdd);
            store_or_add(out + kTileRows * tile + 8, lower, a.ending == kAdd);
        });
    }
};
