// The ways in which formats scale their codes. A Pair here is the upper and the lower row of a quad.
#pragma once

#include "weights/tile.cuh"

// An f16 at the start of each block of 32.
struct BlockScales {
    uint2 scales[kSlices][8];

    struct Slice {
        uint2 scales;

        INLINE Pair apply(Pair values, int pair) const {
            return values * Pair::from_halves(pair < 8 ? scales.x : scales.y).both(pair % 2);
        }
    };

    INLINE Slice load(int slice) const { return {__ldg(&scales[slice][quad_index()])}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        if (lane_in_quad() == 0) scales[source.slice()][quad_index()] = {source.halves(0, 0), source.halves(32, 0)};
    }
};

// An f16 for the block at `Format::kScaleAt`, times the signed `Format::group_scale` of each `Group` values.
template <int Group>
struct GroupScales {
    static constexpr int kWords = kSliceColumns / Group / 2;
    uint32_t block[8];
    uint32_t groups[kSlices][kWords][8];

    struct Slice {
        uint32_t block, groups[kWords];

        INLINE Pair apply(Pair values, int pair) const {
            const int group = pair / 4 * 16 / Group;
            const Pair scale = byte_pair(groups[group / 2], group % 2, group % 2 + 2, 128) * Pair::from_halves(block);
            return values * scale.both(pair % 2);
        }
    };

    INLINE Slice load(int slice) const {
        Slice out;
        out.block = __ldg(&block[quad_index()]);
        UNROLL for (int i = 0; i < kWords; ++i) out.groups[i] = __ldg(&groups[slice][i][quad_index()]);
        return out;
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        const auto biased = [](const uint8_t* bytes, int i) -> uint32_t { return Format::group_scale(bytes, i) + 128; };
        const int word = lane_in_quad(), column = 2 * Group * word;
        if (word == 0 && source.slice() == 0) block[quad_index()] = source.halves(0, Format::kScaleAt);
        if (word >= kWords) return;
        groups[source.slice()][word][quad_index()] =
            source.of_rows(column, biased) | source.of_rows(column + Group, biased) << 8;
    }
};

// Q4_K and Q5_K: a 6-bit scale and a 6-bit minimum for each 32 values, under an f16 each.
//
// A row has four such numbers in a slice: two scales, then two minimums. `most` holds the first two and four bits of
// the last; `rest` holds the third and two bits of the last.
//
// Codes arrive less `Zero`, their middle. Rounding the scale or the minimum by itself would shift a whole group, so
// the small difference between the two products is worked out exactly.
template <int Zero>
struct ScalesAndMinimums {
    uint2 block[8];
    uint32_t most[kSlices][8];
    uint16_t rest[kSlices][8];

    struct Slice {
        uint2 block;
        uint32_t most, rest;

        INLINE Pair apply(Pair values, int pair) const {
            const uint32_t carrier = Pair::carrier(0), spread = __byte_perm(rest, 0, 0x4140);
            const uint32_t scale = insert_masked(pair < 8 ? most : most >> 6, 0x003f003f, carrier);
            const uint32_t minimum =
                pair < 8 ? insert_masked(spread, 0x003f003f, carrier)
                         : insert_masked(most >> 12, 0x000f000f, insert_masked(spread >> 2, 0x00300030, carrier));
            const Pair steps = Pair::integers(scale, 0, 0), step = Pair::from_halves(block.x);
            const Pair factor = steps * step, to_middle = step * Pair::power_of_two(Zero), middle = steps * to_middle;
            const Pair term = Pair::integers(minimum, 0, 0).times_plus(Pair::from_halves(block.y), middle) +
                              steps.times_plus(to_middle, -middle);
            return values.times_plus(factor.both(pair % 2), term.both(pair % 2));
        }
    };

    INLINE Slice load(int slice) const {
        return {__ldg(&block[quad_index()]), __ldg(&most[slice][quad_index()]), __ldg(&rest[slice][quad_index()])};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        if (lane_in_quad() != 0) return;
        const auto number = [&](int column, int is_minimum) {
            return source.of_rows(column, [&](const uint8_t* bytes, int i) -> uint32_t {
                const uint32_t head = bytes[4 + 4 * is_minimum + i / 32 % 4];
                return i < 128 ? head & 63 : (bytes[8 + i / 32] >> 4 * is_minimum & 15) | head >> 6 << 4;
            });
        };
        const uint32_t last = number(32, 1), spread = number(0, 1) | (last & 0x00300030) << 2;
        most[source.slice()][quad_index()] = number(0, 0) | number(32, 0) << 6 | (last & 0x000f000f) << 12;
        rest[source.slice()][quad_index()] = static_cast<uint16_t>(spread | spread >> 8);
        // Minimums are subtracted, so their factor is stored negated.
        if (source.slice() == 0) block[quad_index()] = {source.halves(0, 0), source.halves(0, 2) ^ 0x80008000};
    }
};
