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

// Q4_1 and Q5_1: an f16 scale and an f16 minimum at the start of each block of 32.
template <int Zero>
struct BlockScalesAndMinimums {
    static constexpr int kGroup = 32;
    static constexpr bool kHasTerm = true;
    struct Head {};
    uint4 numbers[8];  // Two scales, then their minimums.

    struct Slice {
        uint4 numbers;

        INLINE Pair factor(int step) const { return Pair::from_halves(step < 2 ? numbers.x : numbers.y); }
        INLINE Pair term(int step) const {
            return factor(step).times_plus(Pair::power_of_two(Zero),
                                           Pair::from_halves(step < 2 ? numbers.z : numbers.w));
        }
    };

    template <class Part>
    static INLINE Slice load(const Head&, const Part& part) {
        return {part.scales.numbers[quad_index()]};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source, Head&) {
        const int i = lane_in_quad();
        reinterpret_cast<uint32_t*>(numbers)[lane_index()] = source.halves(i % 2 * 32, i / 2 * 2);
    }
};

// A number of 4 or 8 bits for each `Group` values of a slice.
template <int Group, int Bits>
struct GroupNumbers {
    static constexpr int kCount = kSliceColumns / Group, kRowBits = kCount * Bits, kWords = larger(kRowBits / 16, 1);

    // A quad's, with a row in each half of a word.
    struct alignas(4 * kWords) Slice {
        uint32_t words[kWords];

        // Adds `width` bits of a step's number, from bit `from` on, to `rest`, starting at bit `at` of each half.
        INLINE uint32_t insert(int step, int from, int width, int at, uint32_t rest) const {
            const int first = step * 16 / Group * Bits + from;
            return move_bits(words[first / 16], first % 16, width, at, rest);
        }

        // Those bits as an integer, less `zero`.
        INLINE Pair integer(int step, int from, int width, int zero) const {
            return Pair::integers(insert(step, from, width, 0, Pair::carrier(0)), 0, zero);
        }
    };
    alignas(16) uint8_t bytes[kTileRows * kRowBits / 8];

    INLINE Slice load() const {
        if constexpr (kRowBits > 8) return reinterpret_cast<const Slice*>(bytes)[quad_index()];
        else return {spread_bytes(reinterpret_cast<const uint16_t*>(bytes)[quad_index()], 0, 1, 0)};
    }

    template <class Format, class Number>
    INLINE void pack(const Source<Format>& source, Number number) {
        constexpr int kPerWord = kCount / kWords;
        if (lane_in_quad() >= kWords) return;
        uint32_t word = 0;
        NO_UNROLL for (int i = 0; i < kPerWord; ++i) {
            word |= source.of_rows((lane_in_quad() * kPerWord + i) * Group, number) << i * Bits;
        }
        if constexpr (kRowBits > 8) reinterpret_cast<Slice*>(bytes)[quad_index()].words[lane_in_quad()] = word;
        else reinterpret_cast<uint16_t*>(bytes)[quad_index()] = static_cast<uint16_t>(word | word >> 8);
    }
};

// The block's `Format::unit`, and a `Format::group_scale(block, i)` of `Rule::kBits` for each `Group` values, which
// `Rule::multiple` turns into a multiple of the unit.
template <int Group, class Rule>
struct GroupScales {
    static constexpr int kGroup = Group;
    static constexpr bool kHasTerm = false;
    using Numbers = GroupNumbers<Group, Rule::kBits>;
    struct Head {
        uint32_t units[8];
    };
    Numbers numbers;

    struct Slice {
        uint32_t unit;
        typename Numbers::Slice numbers;

        INLINE Pair factor(int step) const { return Rule::multiple(numbers, step) * Pair::from_halves(unit); }
    };

    template <class Part>
    static INLINE Slice load(const Head& head, const Part& part) {
        return {head.units[quad_index()], part.scales.numbers.load()};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source, Head& head) {
        const auto unit = [](const uint8_t* block, int) { return Format::unit(block); };
        if (lane_in_quad() == 0 && source.slice() == 0) head.units[quad_index()] = source.of_rows(0, unit);
        numbers.pack(source, [](const uint8_t* block, int i) { return Format::group_scale(block, i); });
    }
};

// A rule for GroupScales: the number less `Zero`.
template <int Zero>
struct Less {
    static constexpr int kBits = 8;

    template <class Numbers>
    static INLINE Pair multiple(const Numbers& numbers, int step) {
        return numbers.integer(step, 0, 8, Zero);
    }
};

// A rule for GroupScales: 2n + 1, where n is the number's low `Width` bits.
template <int Width>
struct Odd {
    static constexpr int kBits = 4;

    template <class Numbers>
    static INLINE Pair multiple(const Numbers& numbers, int step) {
        return Pair::integers(numbers.insert(step, 0, Width, 1, Pair::carrier(0) | 0x00010001), 0, 0);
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
            const uint32_t last =
                insert_masked(most >> 12, 0x000f000f, insert_masked(spread >> 2, 0x00300030, carrier));
            return Pair::integers(step < 2 ? insert_masked(spread, 0x003f003f, carrier) : last, 0, 0);
        }

        INLINE Pair factor(int step) const { return scale(step) * Pair::from_halves(block.x); }
        INLINE Pair term(int step) const {
            return centring_term(scale(step), Pair::from_halves(block.x), Zero, minimum(step),
                                 Pair::from_halves(block.y));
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
