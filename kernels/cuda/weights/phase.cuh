// One matrix times one token, as a part of a matvec kernel: its arguments, its input and its output.
//
// The work is cut into units, each some whole rows of tiles of one matrix in a stack. A unit's items are its tiles, or
// halves of large ones. Workers leave 16 sums for each item in shared memory, and add those up in a fixed order.
#pragma once

#include "activations.cuh"
#include "routing.cuh"
#include "weights/tile.cuh"

struct Phase {
    enum Ending : int {
        kStore,  // As f32.
        kAdd,    // To the residual stream.
        kGated,  // Each tile's upper rows gate its lower ones, into activations.
    };

    const uint8_t* tiles;
    const uint4* input;  // Floats if there is a norm, and else activations.
    void* output;
    const float* bias;
    Routing routing;
    Norm norm;
    Activation activation;
    int format;  // Which of the kernel's.
    int row_tiles, columns, items_per_row;
    int units, units_per_matrix;
    int first_block;    // Of a chain, which takes the first unit.
    int parts;          // The experts whose results a unit sums, each with its own row of input: 1 or `used`.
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
    int matrix, first_tile, tile_count;
    SmallDivisor per_row, per_part;

    INLINE Unit(const Phase& of, const Choice& chosen, uint32_t index)
        : phase(of), choice(chosen), per_row(of.items_per_row) {
        const uint32_t units = phase.units_per_matrix, within = index % units;
        matrix = index / units;
        first_tile = phase.row_tiles * within / units;
        tile_count = phase.row_tiles * (within + 1) / units - first_tile;
        per_part = SmallDivisor(tile_count * per_row.divisor);
    }

    INLINE int items() const { return phase.parts * per_part.divisor; }

    // The first row of tiles of a part, counted through the whole stack. The read is volatile so that it is not made
    // ahead of the test: without a router, the workers may be choosing for a later phase.
    INLINE int first_row(int part) const {
        const volatile int* const chosen = choice.experts;
        return (phase.routing.scores ? chosen[matrix + part] : matrix) * phase.row_tiles + first_tile;
    }

    // A part's items lie in one piece.
    INLINE const uint8_t* locate(int part, int item, int item_bytes) const {
        return phase.tiles + static_cast<int64_t>(first_row(part) * per_row.divisor + item) * item_bytes;
    }
};

// A unit's shared memory, and what the `Workers` do with it before and after their products.
template <class Workers>
struct Workspace {
    Half* input;
    float* input_sums;  // Of each 16 values, since codes have a zero point.
    float2* sums;       // For each item, of each quad's two rows.

    INLINE Workspace(void* shared, const Phase& phase) : input(static_cast<Half*>(shared)) {
        input_sums = reinterpret_cast<float*>(input + phase.parts * phase.columns);
        sums = reinterpret_cast<float2*>(input_sums + phase.parts * phase.columns / 16);
    }

    INLINE void take_input(const Unit& unit) const {
        const Phase& phase = unit.phase;
        const uint4* const from = phase.input + unit.matrix * phase.input_stride;
        if (phase.norm.weight) normalize(reinterpret_cast<const float4*>(from), phase.norm, phase.columns / 4);
        else copy(from, phase.parts * phase.columns / 8);
        Workers::sync();
    }

    // Calls `use(i, get(i))` for each `i` below `count`, with several loads on their way at once.
    template <int AtOnce, class Get, class Use>
    static INLINE void for_each(int count, Get get, Use use) {
        NO_UNROLL for (int first = threadIdx.x; first < count; first += AtOnce * Workers::kThreads) {
            decltype(get(0)) values[AtOnce];
            UNROLL for (int j = 0; j < AtOnce; ++j)
                values[j] = get(min(first + j * Workers::kThreads, count - 1));
            UNROLL for (int j = 0; j < AtOnce; ++j) {
                if (first + j * Workers::kThreads < count) use(first + j * Workers::kThreads, values[j]);
            }
        }
    }

    static INLINE float sum_of(uint32_t pair) { return widen(pair).x + widen(pair).y; }

    INLINE void copy(const uint4* from, int count) const {
        for_each<4>(
            count, [&](int i) { return from[i]; },
            [&](int i, uint4 eight) {
                reinterpret_cast<uint4*>(input)[i] = eight;
                const float sum = sum_lanes<2>(sum_of(eight.x) + sum_of(eight.y) + (sum_of(eight.z) + sum_of(eight.w)));
                if (i % 2 == 0) input_sums[i / 2] = sum;
            });
    }

    // The weighted values wait in f32, in the place of the sums, until their scale is known.
    INLINE void normalize(const float4* from, const Norm& norm, int count) const {
        struct Loaded {
            float4 values, weights;
        };
        float4* const stash = reinterpret_cast<float4*>(sums);
        float total = 0.0f;
        for_each<2>(
            count, [&](int i) { return Loaded{from[i], reinterpret_cast<const float4*>(norm.weight)[i]}; },
            [&](int i, Loaded loaded) { total += squares(loaded.values), stash[i] = loaded.values * loaded.weights; });
        const float scale = norm.scale(Workers::sum(total));
        NO_UNROLL for (int i = threadIdx.x; i < count; i += Workers::kThreads) {
            const uint2 stored = store_activations(input, 4 * i, stash[i], scale);
            const float sum = sum_lanes<4>(sum_of(stored.x) + sum_of(stored.y));
            if (i % 4 == 0) input_sums[i / 4] = sum;
        }
    }

    // After a barrier. A warp takes a row of tiles.
    INLINE void give_output(const Unit& unit) const {
        const Phase& phase = unit.phase;
        const bool weighs = phase.routing.scores && !phase.norm.weight;
        const volatile float* const shares = unit.choice.shares;  // Unwritten without a router.
        NO_UNROLL for (int tile = warp_index(); tile < unit.tile_count; tile += Workers::kThreads / 32) {
            const float2* const own = sums + 8 * tile * unit.per_row.divisor + quad_index();
            float upper = 0.0f, lower = 0.0f;
#pragma unroll 4
            for (int i = lane_in_quad(); i < phase.parts * unit.per_row.divisor; i += 4) {
                const int part = unit.per_row.quotient(i);
                const float2 rows = own[8 * (i + part * (unit.per_part.divisor - unit.per_row.divisor))];
                const float share = weighs ? shares[part] : 1.0f;
                upper += share * rows.x, lower += share * rows.y;
            }
            NO_UNROLL for (int part = lane_in_quad(); phase.bias && part < phase.parts; part += 4) {
                const float* const bias = phase.bias + (unit.first_row(part) + tile) * kTileRows + quad_index();
                const float share = weighs ? shares[part] : 1.0f;
                upper += share * bias[0], lower += share * bias[8];
            }
            finish(phase, unit.matrix * phase.output_stride, unit.first_tile + tile, sum_lanes<4>(upper),
                   sum_lanes<4>(lower));
        }
    }

    static INLINE void finish(const Phase& phase, int offset, int tile, float upper, float lower) {
        if (phase.ending == Phase::kGated) {
            if (lane_in_quad() > 0) return;
            store_activation(static_cast<Half*>(phase.output) + offset, 8 * tile + quad_index(),
                             phase.activation(upper, lower));
        } else if (lane_in_quad() < 2) {
            const float value = lane_in_quad() ? lower : upper;
            float* const out =
                static_cast<float*>(phase.output) + offset + kTileRows * tile + quad_index() + 8 * lane_in_quad();
            // No other thread adds here. The atomic only spares the wait for a load.
            if (phase.ending == Phase::kAdd) atomicAdd(out, value);
            else *out = value;
        }
    }
};
