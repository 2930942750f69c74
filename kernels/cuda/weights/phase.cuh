// One matrix times one token, as a part of a matvec kernel: its arguments, its input and its output.
//
// The work is cut into units, each some whole rows of tiles of one matrix in a stack. A unit's items are its tiles, or
// halves of large ones. Workers leave 16 sums for each item in shared memory, and add those up in a fixed order.
#pragma once

#include "activations.cuh"
#include "routing.cuh"
#include "weights/dot.cuh"

struct Phase {
    const uint8_t* tiles;
    const uint4* input;  // Floats if there is a norm, and else activations.
    void* output;
    const float* bias;
    Routing routing;
    Norm norm;
    Activation activation;
    uint32_t format;  // Which of a chain's.
    uint32_t row_tiles, columns, items_per_row, item_bytes;
    uint32_t units_per_matrix;
    uint32_t parts;     // The experts whose results a unit sums, each with its own row of input: 1 or `used`.
    int input_stride;   // In 16 bytes, between heads.
    int output_stride;  // Between matrices that are not summed.
    Ending ending;
    int waits;    // Unless it touches nothing that the phase or kernel before it writes.
    int chooses;  // Experts, unless an earlier phase has chosen them.
    int padding;
};

struct Unit {
    const Phase& phase;
    const Choice& choice;
    uint32_t matrix, first_tile, tile_count;
    SmallDivisor per_row, per_part;

    INLINE Unit(const Phase& of, const Choice& chosen, uint32_t index)
        : phase(of), choice(chosen), per_row(of.items_per_row) {
        const uint32_t units = phase.units_per_matrix, within = index % units;
        matrix = index / units;
        first_tile = phase.row_tiles * within / units;
        tile_count = phase.row_tiles * (within + 1) / units - first_tile;
        per_part = SmallDivisor(tile_count * per_row.divisor);
    }

    INLINE uint32_t items() const { return phase.parts * per_part.divisor; }

    // The first row of tiles of a part, counted through the whole stack. The read is volatile so that it is not made
    // ahead of the test: without a router, the workers may be choosing for a later phase.
    INLINE int first_row(int part) const {
        const volatile int* const chosen = choice.experts;
        return (phase.routing.scores ? chosen[matrix + part] : matrix) * phase.row_tiles + first_tile;
    }

    // A part's items lie in one piece.
    INLINE const uint8_t* locate(uint32_t part, uint32_t item) const {
        return phase.tiles + static_cast<uint64_t>(first_row(part) * per_row.divisor + item) * phase.item_bytes;
    }
};

// A unit's shared memory, and what the `Workers` do with it before and after their products.
//
// They take its items in turn, up to 32 each. Lane `i` of a worker works out where its item `i` belongs.
template <class Workers>
struct Workspace {
    static constexpr uint32_t kWarps = Workers::kThreads / 32;
    const Unit& unit;
    const Phase& phase;
    Half* input;
    float* input_sums;  // Of each 16 values, since codes have a zero point.
    float2* sums;       // For each item, of each quad's two rows. A row of tiles has those of all parts together.
    uint32_t part, input_item, sums_item;
    float share = 1.0f;

    static INLINE uint32_t own_item() { return warp_index() + kWarps * lane_index(); }

    // Reads nothing that the phase before it writes.
    INLINE Workspace(void* shared, const Unit& of) : unit(of), phase(of.phase), input(static_cast<Half*>(shared)) {
        input_sums = reinterpret_cast<float*>(input + phase.parts * phase.columns);
        sums = reinterpret_cast<float2*>(input_sums + phase.parts * phase.columns / 16);
        if (phase.norm.weight) {
            for_each<2>(
                phase.columns / 4,
                [&](uint32_t i) { return __ldg(reinterpret_cast<const float4*>(phase.norm.weight) + i); },
                [&](uint32_t i, float4 weights) { stash()[i] = weights; });
        }
        const uint32_t item = min(own_item(), unit.items() - 1), within = unit.per_part.remainder(item);
        part = unit.per_part.quotient(item);
        input_item = part * phase.items_per_row + unit.per_row.remainder(within);
        sums_item = unit.per_row.quotient(within) * row_items() + input_item;
    }

    INLINE uint32_t row_items() const { return phase.parts * phase.items_per_row; }
    INLINE bool weighs() const { return phase.routing.scores && !phase.norm.weight; }

    // A norm's weights, and then the weighted values, wait in the place of the sums until their scale is known.
    INLINE float4* stash() const { return reinterpret_cast<float4*>(sums); }

    INLINE void take_input() {
        const uint4* const from = phase.input + unit.matrix * phase.input_stride;
        if (phase.norm.weight) normalize(reinterpret_cast<const float4*>(from), phase.columns / 4);
        else copy(from, phase.parts * phase.columns / 8);
        Workers::sync();
        if (weighs()) share = *static_cast<const volatile float*>(unit.choice.shares + part);
    }

    // Calls `use(i, get(i))` for each `i` below `count`, with several loads on their way at once.
    template <int AtOnce, class Get, class Use>
    static INLINE void for_each(uint32_t count, Get get, Use use) {
        NO_UNROLL for (uint32_t first = threadIdx.x; first < count; first += AtOnce * Workers::kThreads) {
            decltype(get(0)) values[AtOnce];
            UNROLL for (int j = 0; j < AtOnce; ++j)
                values[j] = get(min(first + j * Workers::kThreads, count - 1));
            UNROLL for (int j = 0; j < AtOnce; ++j) {
                if (first + j * Workers::kThreads < count) use(first + j * Workers::kThreads, values[j]);
            }
        }
    }

    static INLINE float sum_of(uint32_t pair) { return widen(pair).x + widen(pair).y; }

    INLINE void copy(const uint4* from, uint32_t count) const {
        for_each<4>(
            count, [&](uint32_t i) { return from[i]; },
            [&](uint32_t i, uint4 eight) {
                reinterpret_cast<uint4*>(input)[i] = eight;
                const float sum = sum_lanes<2>(sum_of(eight.x) + sum_of(eight.y) + (sum_of(eight.z) + sum_of(eight.w)));
                if (i % 2 == 0) input_sums[i / 2] = sum;
            });
    }

    INLINE void normalize(const float4* from, uint32_t count) const {
        float total = 0.0f;
        for_each<2>(
            count, [&](uint32_t i) { return from[i]; },
            [&](uint32_t i, float4 values) { total += squares(values), stash()[i] = values * stash()[i]; });
        const float scale = phase.norm.scale(Workers::sum(total));
        for_each<2>(
            count, [&](uint32_t i) { return stash()[i]; },
            [&](uint32_t i, float4 values) {
                const uint2 stored = store_activations(input, 4 * i, values, scale);
                const float sum = sum_lanes<4>(sum_of(stored.x) + sum_of(stored.y));
                if (i % 4 == 0) input_sums[i / 4] = sum;
            });
    }

    // A worker leaves the sums of its item `turn`, which lies at `weights`.
    template <class Format>
    INLINE void multiply(uint32_t turn, const uint8_t* weights) const {
        const uint32_t column = from_lane(input_item, turn) * Item<Format>::kColumns;
        float* const out = &sums[8 * from_lane(sums_item, turn) + quad_index()].x;
        const float factor = from_lane(share, turn);
        const float2 rows = Item<Format>::dot(weights, input + column, input_sums + column / 16);
        const float half = trade(rows.x, rows.y, 1), whole = half + __shfl_xor_sync(kAllLanes, half, 2);
        if (lane_in_quad() < 2) out[lane_in_quad()] = factor * whole;
    }

    // After a barrier. A warp takes a row of tiles.
    INLINE void give_output() const {
        const uint32_t count = row_items();
        NO_UNROLL for (uint32_t tile = warp_index(); tile < unit.tile_count; tile += kWarps) {
            float2 total = phase.bias ? biases(tile) : float2{};
            const float2* const own = sums + 8 * (tile * count + lane_in_quad()) + quad_index();
            NO_UNROLL for (uint32_t first = 0; first < count; first += 16) {
                float2 four[4];
                UNROLL for (uint32_t i = 0; i < 4; ++i)
                    four[i] = first + 4 * i + lane_in_quad() < count ? own[8 * (first + 4 * i)] : float2{};
                total.x += (four[0].x + four[1].x) + (four[2].x + four[3].x);
                total.y += (four[0].y + four[1].y) + (four[2].y + four[3].y);
            }
            finish(unit.matrix * phase.output_stride, unit.first_tile + tile, sum_lanes<4>(total.x),
                   sum_lanes<4>(total.y));
        }
    }

    // A lane's terms of its quad's two biases.
    INLINE float2 biases(uint32_t tile) const {
        float2 total = {};
        NO_UNROLL for (uint32_t of = lane_in_quad(); of < phase.parts; of += 4) {
            const float* const bias = phase.bias + (unit.first_row(of) + tile) * kTileRows + quad_index();
            const float factor = weighs() ? *static_cast<const volatile float*>(unit.choice.shares + of) : 1.0f;
            total.x += factor * bias[0], total.y += factor * bias[8];
        }
        return total;
    }

    INLINE void finish(uint32_t offset, uint32_t tile, float upper, float lower) const {
        if (phase.ending == kGated) {
            if (lane_in_quad() > 0) return;
            store_activation(static_cast<Half*>(phase.output), offset + 8 * tile + quad_index(),
                             phase.activation(upper, lower));
        } else if (lane_in_quad() < 2) {
            const float value = lane_in_quad() ? lower : upper;
            float* const out =
                static_cast<float*>(phase.output) + (offset + kTileRows * tile + quad_index() + 8 * lane_in_quad());
            store_or_add(out, value, phase.ending == kAdd);
        }
    }
};
