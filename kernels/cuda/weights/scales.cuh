// The ways in which formats scale a slice's codes.
//
// Each has a `Head` for the whole tile, and a `Slice` in registers that gives every step a `factor` and perhaps a
// `term`, the same for `kGroup` values. A Pair here is the upper and the lower row of a quad.
#pragma once

#include "weights/tile.cuh"

// zero × scale × unit − minimum × minimum_unit, for codes that arrive less `zero`, a power of two. The products nearly
// cancel, and rounding either one would shift a whole group of weights, so the first one's error is added back.
INLINE Pair centring_term(Pair scale, Pair unit, int zero, Pair minimum, Pair minimum_unit) {
    const Pair to_middle = unit * Pair::power_of_two(zero), middle = scale * to_middle;
    return minimum.times_plus(-minimum_unit, middle) + scale.times_plus(to_middle, -middle);
}

// An f16 at the start of each block of 32.
struct BlockScales {
    static constexpr int kGroup = 32;
    static constexpr bool kHasTerm = false;
    struct Head {};
    uint2 scales[8];

    struct Slice {
        uint2 scales;

        INLINE Pair factor(int step) const { return Pair::from_halves(step < 2 ? scales.x : scales.y); }
    };

    template <class Part>
    static INLINE Slice load(const Head&, const Part& part) {
        return {part.scales.scales[quad_index()]};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source, Head&) {
        if (lane_in_quad() == 0) scales[quad_index()] = {source.halves(0, 0), source.halves(32, 0)};
    }
};

// An f16 for the block at `Format::kScaleAt`, times the signed `Format::group_scale` of each `Group` values.
template <int Group>
struct GroupScales {
    static constexpr int kGroup = Group, kWords = kSliceColumns / Group / 2;
    static constexpr bool kHasTerm = false;
    struct Head {
        uint32_t block[8];
    };
    struct alignas(4 * kWords) Bytes {
        uint32_t words[kWords];
    };
    Bytes groups[8];

    struct Slice {
        uint32_t block;
        Bytes groups;

        INLINE Pair factor(int step) const {
            const int group = step * 16 / Group;
            const uint32_t bytes = spread_bytes(groups.words[group / 2], group % 2, group % 2 + 2, Pair::carrier(0));
            return Pair::integers(bytes, 0, 128) * Pair::from_halves(block);
        }
    };

    template <class Part>
    static INLINE Slice load(const Head& head, const Part& part) {
        return {head.block[quad_index()], part.scales.groups[quad_index()]};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source, Head& head) {
        const auto biased = [](const uint8_t* bytes, int i) -> uint32_t { return Format::group_scale(bytes, i) + 128; };
        const int word = lane_in_quad(), column = 2 * Group * word;
        if (word == 0 && source.slice() == 0) head.block[quad_index()] = source.halves(0, Format::kScaleAt);
        if (word >= kWords) return;
        groups[quad_index()].words[word] = source.of_rows(column, biased) | source.of_rows(column + Group, biased) << 8;
    }
};

// Q4_K and Q5_K: a 6-bit scale and a 6-bit minimum for each 32 values, under an f16 each.
//
// A row has four such numbers in a slice: two scales, then two minimums. `most` holds the first two and four bits of
// the last; `rest` holds the third and two bits of the last.
template <int Zero>
struct ScalesAndMinimums {
    static constexpr int kGroup = 32;
    static constexpr bool kHasTerm = true;
    struct Head {
        uint2 block[8];
    };
    uint32_t most[8];
    uint16_t rest[8];

    struct Slice {
        uint2 block;
        uint32_t most, rest;

        INLINE Pair scale(int step) const {
            return Pair::integers(insert_masked(step < 2 ? most : most >> 6, 0x003f003f, Pair::carrier(0)), 0, 0);
        }

        INLINE Pair minimum(int step) const {
            const uint32_t carrier = Pair::carrier(0), spread = spread_bytes(rest, 0, 1, 0);
            const uint32_t last = insert_masked(most >> 12, 0x000f000f, insert_masked(spread >> 2, 0x00300030, carrier));
            return Pair::integers(step < 2 ? insert_masked(spread, 0x003f003f, carrier) : last, 0, 0);
        }

        INLINE Pair factor(int step) const { return scale(step) * Pair::from_halves(block.x); }
        INLINE Pair term(int step) const {
            return centring_term(scale(step), Pair::from_halves(block.x), Zero, minimum(step), Pair::from_halves(block.y));
        }
    };

    template <class Part>
    static INLINE Slice load(const Head& head, const Part& part) {
        return {head.block[quad_index()], part.scales.most[quad_index()], part.scales.rest[quad_index()]};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source, Head& head) {
        if (lane_in_quad() != 0) return;
        const auto number = [&](int column, int is_minimum) {
            return source.of_rows(column, [&](const uint8_t* bytes, int i) -> uint32_t {
                const uint32_t first = bytes[4 + 4 * is_minimum + i / 32 % 4];
                return i < 128 ? first & 63 : (bytes[8 + i / 32] >> 4 * is_minimum & 15) | first >> 6 << 4;
            });
        };
        const uint32_t last = number(32, 1), spread = number(0, 1) | (last & 0x00300030) << 2;
        most[quad_index()] = number(0, 0) | number(32, 0) << 6 | (last & 0x000f000f) << 12;
        rest[quad_index()] = static_cast<uint16_t>(spread | spread >> 8);
        if (source.slice() == 0) head.block[quad_index()] = {source.halves(0, 0), source.halves(0, 2)};
    }
};
