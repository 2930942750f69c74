// A format made of small integer codes (codes.cuh) and their scales (scales.cuh). One that derives from this adds its
// block in the file: `kBlockValues`, `kBlockBytes`, and whatever its codes and scales ask of it to pack themselves.
#pragma once

#include "weights/codes.cuh"
#include "weights/scales.cuh"

template <class CodesOfSlice, class ScalesOfSlice>
struct Quantized : ScalesOfSlice::Head {
    using Codes = CodesOfSlice;
    using Scales = ScalesOfSlice;
    using Head = typename Scales::Head;
    static constexpr int kTableBytes = Codes::kTableBytes;

    // The f16 that scales a whole block. Most formats start with it.
    static INLINE uint32_t unit(const uint8_t* block) { return half_at(block, 0); }

    struct Part {
        Codes codes;
        Scales scales;
    };
    Part parts[kSlices];

    // A lane's share of a slice, in registers.
    struct Slice {
        typename Codes::Slice codes;
        typename Scales::Slice scales;
    };
    static INLINE Slice load(const Head& head, const Part& part) {
        return {part.codes.load(), Scales::load(head, part)};
    }

    // The weights of pair `pair % 4` of step `pair / 4`.
    static INLINE Pair decode(const Slice& slice, int pair) {
        const int at = Codes::first_bit(pair % 2), step = pair / 4;
        Pair values = Pair::integers(slice.codes.bits(pair, Pair::carrier(at)), at, Codes::kZero);
        if constexpr (Codes::kHasSigns) values = values.with_signs(slice.codes.signs(pair));
        const Pair factor = slice.scales.factor(step).both(pair % 2);
        if constexpr (Scales::kHasTerm) return values.times_plus(factor, slice.scales.term(step).both(pair % 2));
        else return values * factor;
    }

    // Its codes alone, as subnormal halves.
    static INLINE Pair bare(const typename Codes::Slice& codes, int pair) {
        if constexpr (Codes::kHasSigns) return Pair::from_halves(codes.signed_bits(pair));
        else return Pair::from_halves(codes.bits(pair, 0));
    }

    // A slice's product with a token for both rows, from each group's products of bare codes, kept at its first step,
    // and each step's sum of the token.
    static INLINE float2 weigh(const typename Scales::Slice& scales, const float2 (&products)[kSteps],
                               const float* sums) {
        constexpr int kTogether = Scales::kGroup / 16;
        const float4 four = *reinterpret_cast<const float4*>(sums);
        const float step_sums[kSteps] = {four.x, four.y, four.z, four.w};
        float2 rows = {};
        UNROLL for (int step = 0; step < kSteps; step += kTogether) {
            const float2 product = products[step];
            const float sum = kTogether == 2 ? step_sums[step] + step_sums[step + 1] : step_sums[step];
            const float2 factor = scales.factor(step).floats();
            const float offset = Codes::kZero ? Codes::kZero * sum : 0.0f;
            rows.x += factor.x * (product.x * (1 << (24 - Codes::first_bit(0))) - offset);
            rows.y += factor.y * (product.y * (1 << (24 - Codes::first_bit(1))) - offset);
            if constexpr (Scales::kHasTerm) {
                const float2 term = scales.term(step).floats();
                rows.x += term.x * sum, rows.y += term.y * sum;
            }
        }
        return rows;
    }

    // Writes this thread's share of the tile.
    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        parts[source.slice()].codes.pack(source);
        parts[source.slice()].scales.pack(source, *this);
    }
};
