// An item, which is a tile or half of one that has no head, in a warp's registers, and their product with one token.
#pragma once

#include "activations.cuh"
#include "weights/tile.cuh"

#if HAS_TENSOR_CORES

// Decoding every weight would be slower than memory. So tensor cores take the bare codes, and the sums are scaled.
// The eight columns of the other operand are the token's eight runs of 32 values, and each product keeps the column
// that belongs to its codes. That leaves the sums of slice `t` with lane `t` of each quad.
template <class Format, int Slices>
struct DotItem {
    typename Format::Codes::Slice codes[Slices];
    typename Format::Scales::Slice scales;

    INLINE void load(const uint8_t* item) {
        const Format& tile = *reinterpret_cast<const Format*>(item);
        UNROLL for (int i = 0; i < Slices; ++i) codes[i] = tile.parts[i].codes.load();
        scales = Format::Scales::load(tile, tile.parts[lane_in_quad()]);
    }

    // Sums each 16 values of the token, since codes have a zero point, and then waits for all.
    template <class Workers>
    static INLINE void sum_input(const Half* input, int count, float* sums) {
        NO_UNROLL for (int i = threadIdx.x; i < count / 16; i += Workers::kThreads) {
            float sum = 0.0f;
            UNROLL for (int half = 0; half < 2; ++half) {
                const uint4 eight = reinterpret_cast<const uint4*>(input)[2 * i + (half ^ i / 4 % 2)];
                const uint32_t pairs[4] = {eight.x, eight.y, eight.z, eight.w};
                UNROLL for (uint32_t pair : pairs) sum += widen(pair).x + widen(pair).y;
            }
            sums[i] = sum;
        }
        Workers::sync();
    }

    // For a quad's two rows.
    INLINE float2 dot(const Half* input, const float* input_sums) const {
        constexpr int kTogether = Format::Scales::kGroup / 16;
        const uint4 b = load_matrices(input + lane_index() % (2 * Slices) * 32 + lane_index() / 8 * 8);
        float2 by_step[kSteps] = {};
        UNROLL for (int step = 0; step < Slices * kSteps; step += kTogether) {
            float sums[4] = {};
            UNROLL for (int i = step; i < step + kTogether; ++i) {
                Fragment bare;
                UNROLL for (int j = 0; j < 4; ++j) bare.pairs[j] = Format::bare(codes[i / kSteps], i % kSteps * 4 + j);
                mma(sums, bare, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
            }
            if (step / kSteps == lane_in_quad()) by_step[step % kSteps] = {sums[step / 2 % 2], sums[2 + step / 2 % 2]};
        }
        const float2 rows = Format::weigh(scales, by_step, input_sums + kSteps * lane_in_quad());
        return {sum_lanes<4>(rows.x), sum_lanes<4>(rows.y)};
    }
};

#else

template <class Format, int Slices>
struct DotItem {
    typename Format::Slice slices[Slices];

    INLINE void load(const uint8_t* item) {
        const Format& tile = *reinterpret_cast<const Format*>(item);
        UNROLL for (int i = 0; i < Slices; ++i) slices[i] = Format::load(tile, tile.parts[i]);
    }

    template <class Workers>
    static INLINE void sum_input(const Half*, int, float*) {}

    INLINE float2 dot(const Half* input, const float*) const {
        float sums[2] = {};
        UNROLL for (int pair = 0; pair < Slices * 16; ++pair) {
            const float2 x = widen(reinterpret_cast<const uint32_t*>(input)[pair / 2 * 4 + lane_in_quad()]);
            const Pair weights = Format::decode(slices[pair / 16], pair % 16);
            sums[pair % 2] = fmaf(weights.y, x.y, fmaf(weights.x, x.x, sums[pair % 2]));
        }
        return {sum_lanes<4>(sums[0]), sum_lanes<4>(sums[1])};
    }
};

#endif
