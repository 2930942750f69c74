// A step that multiplies a matrix by up to eight tokens. Grid: shares of the rows × splits of the columns.
//
// A job keeps its columns of the input in shared memory, and goes through its rows a round at a time: the workers leave
// the sums of each item, and then add up each row's in a fixed order.
#pragma once

#include "chain/formats.cuh"
#include "chain/site.cuh"

struct TimesFew {
    static constexpr uint32_t kTokens = 8, kRoundItems = 48;
    using Sums = float4[kRoundItems][32];

    struct Arguments {
        const uint8_t* tiles;
        const Half* input;
        void* output;  // As for a Matmul.
        const float* bias;
        Activation activation;
        uint32_t format, item_bytes, tile_items;
        uint32_t row_tiles, column_tiles, tokens;
        uint32_t output_stride, split_stride;
        uint32_t gated, padding;
    };

    struct Job {
        uint32_t split, first_tile, end_tile, first_column_tile, column_tiles, row_items, round_tiles;

        INLINE Job(const Step& step, const Arguments& a, uint32_t job) : split(job / step.grid.x) {
            const uint32_t share = job % step.grid.x;
            first_tile = a.row_tiles * share / step.grid.x, end_tile = a.row_tiles * (share + 1) / step.grid.x;
            first_column_tile = a.column_tiles * split / step.grid.y;
            column_tiles = a.column_tiles * (split + 1) / step.grid.y - first_column_tile;
            row_items = column_tiles * a.tile_items;
            round_tiles = kRoundItems / row_items;
        }

        // Calls `use(first row of tiles, how many)`.
        template <class Use>
        INLINE void for_each_round(Use use) const {
            NO_UNROLL for (uint32_t tile = first_tile; tile < end_tile; tile += round_tiles)
                use(tile, min(round_tiles, end_tile - tile));
        }

        // In 16 bytes. The odd one puts the same columns of all tokens in different banks.
        INLINE uint32_t input_stride() const { return column_tiles * kTileColumns / 8 + 1; }
    };

    static INLINE void send(const Step& step, const Arguments& a, Link& link) {
        NO_UNROLL for (uint32_t index = step.first_job(); index < step.jobs; index += gridDim.x) {
            const Job job(step, a, index);
            job.for_each_round([&](uint32_t first, uint32_t count) {
                link.ring.send(count, job.row_items, a.item_bytes, [&](uint32_t row) {
                    const uint64_t tile = (first + row) * a.column_tiles + job.first_column_tile;
                    return a.tiles + tile * (a.tile_items * a.item_bytes);
                });
            });
        }
    }

    static INLINE void work(const Step& step, const Arguments& a, Link& link) {
        Sums& sums = *static_cast<Sums*>(link.shared);
        uint4* const input = reinterpret_cast<uint4*>(&sums + 1);
        if (step.first_job() < step.jobs) load_tables_of<Workers::kThreads>(a.format);
        NO_UNROLL for (uint32_t index = step.first_job(); index < step.jobs; index += gridDim.x) {
            const Job job(step, a, index);
            const SmallDivisor per_chunk(Ring::chunk_items(a.item_bytes));
            const uint32_t own_column = (warp_index() + Ring::kWorkers * lane_index()) % job.row_items;
            const uint4* const own_row = input + lane_index() % 8 * job.input_stride() + lane_index() / 8;
            link.take_turn();
            take_input(a, job, input);
            job.for_each_round([&](uint32_t first, uint32_t count) {
                const Ring::Hand hand = link.ring.deal(count * job.row_items, a.item_bytes, per_chunk);
                float4* const own_sums = &sums[warp_index()][lane_index()];
                Workers::sync();
                with_format(a.format, [&](auto format) {
                    using Format = typename decltype(format)::Type;
                    hand.play([&](uint32_t turn, const uint8_t* weights) {
                        const uint4* const columns =
                            own_row + from_lane(own_column, turn) * (Item<Format>::kColumns / 8);
                        own_sums[turn * Workers::kThreads] = multiply<Format>(weights, columns);
                    });
                });
                Workers::sync();
                NO_UNROLL for (uint32_t row = warp_index(); row < count; row += Ring::kWorkers)
                    give_output(a, job, first + row, sums + row * job.row_items);
            });
        }
    }

    // Two warps copy each token. Absent ones are zeros.
    static INLINE void take_input(const Arguments& a, const Job& job, uint4* input) {
        constexpr uint32_t kPerToken = Workers::kThreads / kTokens, kPerTile = kTileColumns / 8;
        const uint32_t token = threadIdx.x / kPerToken, first = min(token, a.tokens - 1) * a.column_tiles;
        const uint4* const from = reinterpret_cast<const uint4*>(a.input) + (first + job.first_column_tile) * kPerTile;
        NO_UNROLL for (uint32_t i = threadIdx.x % kPerToken; i < job.column_tiles * kPerTile; i += kPerToken)
            start_copy(input + token * job.input_stride() + i, {from + i, token < a.tokens});
        finish_copies();
    }

    // A warp's sums for an item, as `mma` leaves them.
    template <class Format>
    static INLINE float4 multiply(const uint8_t* weights, const uint4* columns) {
        const Format& tile = *reinterpret_cast<const Format*>(weights);
        float even[4] = {}, odd[4] = {};
        UNROLL for (int i = 0; i < Item<Format>::kOwnSlices; ++i) {
            const auto slice = Format::load(tile, tile.parts[i]);
            UNROLL for (int step = 0; step < kSteps; step += 2) {
                const uint4 b = load_matrices(columns + 2 * (kSteps * i + step));
                mma(even, decode_step<Format>(slice, step), b.x, b.y);
                mma(odd, decode_step<Format>(slice, step + 1), b.z, b.w);
            }
        }
        return {even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]};
    }

    // A warp finishes a row of tiles.
    static INLINE void give_output(const Arguments& a, const Job& job, uint32_t tile, const float4 (*sums)[32]) {
        const uint32_t row = tile * kTileRows + quad_index();
        float4 total = {};
        if (a.bias && job.split == 0) total = {a.bias[row], a.bias[row], a.bias[row + 8], a.bias[row + 8]};
#pragma unroll 4
        for (uint32_t i = 0; i < job.row_items; ++i) total = blend(total, 1.0f, sums[i][lane_index()], 1.0f);

        const auto put = [&](uint32_t token, float upper, float lower) {
            if (token >= a.tokens) return;
            const uint32_t start = job.split * a.split_stride + token * a.output_stride;
            if (a.gated) {
                store_activation(static_cast<Half*>(a.output) + start, 8 * tile + quad_index(),
                                 a.activation(upper, lower));
            } else {
                float* const out = static_cast<float*>(a.output) + start + row;
                out[0] = upper, out[8] = lower;
            }
        };
        put(2 * lane_in_quad(), total.x, total.z), put(2 * lane_in_quad() + 1, total.y, total.w);
    }
};
