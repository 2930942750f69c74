// A warp's product of some weights with one token.
#pragma once

#include "activations.cuh"
#include "weights/tile.cuh"

// What a warp takes at a time: a tile, or half of one that is too large for its registers and has no head.
template <class Format>
struct Item {
    static constexpr int kPerTile = sizeof(Format) > 5000 ? 2 : 1, kOwnSlices = kSlices / kPerTile;
    static constexpr int kBytes = sizeof(Format) / kPerTile, kColumns = kTileColumns / kPerTile;

    // A lane's terms of its quad's two rows. `input_sums` has the sum of each 16 values of `input`.
    static INLINE float2 dot(const uint8_t* weights, const Half* input, const float* input_sums);
};

#if HAS_TENSOR_CORES

// Decoding every weight would be slower than memory. So tensor cores take the bare codes, and the sums are scaled.
// The eight columns of the other operand are the token's eight runs of 32 values, and each product keeps the column
// that belongs to its codes. That leaves the sums of slice `t` with lane `t` of each quad.
template <class Format>
INLINE float2 Item<Format>::dot(const uint8_t* weights, const Half* input, const float* input_sums) {
    const Format& tile = *reinterpret_cast<const Format*>(weights);
    typename Format::Codes::Slice codes[kOwnSlices];
    UNROLL for (int i = 0; i < kOwnSlices; ++i)
        codes[i] = tile.parts[i].codes.load();
    const auto scales = Format::Scales::load(tile, tile.parts[lane_in_quad()]);

    constexpr int kTogether = Format::Scales::kGroup / 16;
    const uint4 b = load_matrices(input + lane_index() % (2 * kOwnSlices) * 32 + lane_index() / 8 * 8);
    float2 by_step[kSteps] = {};
    UNROLL for (int step = 0; step < kOwnSlices * kSteps; step += kTogether) {
        float sums[4] = {};
        UNROLL for (int i = step; i < step + kTogether; ++i) {
            Fragment bare;
            UNROLL for (int j = 0; j < 4; ++j)
                bare.pairs[j] = Format::bare(codes[i / kSteps], i % kSteps * 4 + j);
            mma(sums, bare, i % 2 ? b.z : b.x, i % 2 ? b.w : b.y);
        }
        if (step / kSteps == lane_in_quad()) by_step[step % kSteps] = {sums[step / 2 % 2], sums[2 + step / 2 % 2]};
    }
    return Format::weigh(scales, by_step, input_sums + kSteps * lane_in_quad());
}

#else

template <class Format>
INLINE float2 Item<Format>::dot(const uint8_t* weights, const Half* input, const float*) {
    const Format& tile = *reinterpret_cast<const Format*>(weights);
    typename Format::Slice slices[kOwnSlices];
    UNROLL for (int i = 0; i < kOwnSlices; ++i)
        slices[i] = Format::load(tile, tile.parts[i]);

    float sums[2] = {};
    UNROLL for (int pair = 0; pair < kOwnSlices * 16; ++pair) {
        const float2 x = widen(reinterpret_cast<const uint32_t*>(input)[pair / 2 * 4 + lane_in_quad()]);
        const Pair values = Format::decode(slices[pair / 16], pair % 16);
        sums[pair % 2] = fmaf(values.y, x.y, fmaf(values.x, x.x, sums[pair % 2]));
    }
    return {sums[0], sums[1]};
}

#endif
