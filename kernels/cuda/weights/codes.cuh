// The ways in which formats store a slice's codes.
//
// Each has a `Slice` in registers, whose `bits(pair, rest)` puts two unsigned integers into the halves of `rest`,
// from `first_bit(row)` on. A value is its integer less `kZero`, negated where bits 15 and 31 of `signs(pair)` say.
#pragma once

#include "weights/tile.cuh"

struct Unsigned {
    INLINE uint32_t signs(int) const { return 0; }
};

// `Format::code(block, i)` as it is, in 4 to 8 bits. Bits above the fourth, unless there are eight, lie apart.
template <int Bits, int Zero, bool Apart = Bits % 4 != 0>
struct LinearCodes {
    static constexpr int kZero = Zero;
    Plane<Bits> plane;

    // Every other nibble is used where it lies, which saves a shift.
    static INLINE int first_bit(int row) { return Bits == 4 ? 4 * row : 0; }

    struct Slice : Unsigned {
        typename Plane<Bits>::Slice plane;

        INLINE uint32_t bits(int pair, uint32_t rest) const {
            if (Bits == 8) return spread_bytes(plane.words[pair / 2], pair % 2, pair % 2 + 2, rest);
            return plane.insert(pair, first_bit(pair % 2), rest);
        }
    };
    INLINE Slice load() const { return {{}, plane.load()}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        plane.pack([&](int pair, int member) { return source.code(pair, member); });
    }
};

template <int Bits, int Zero>
struct LinearCodes<Bits, Zero, true> : LinearCodes<4, Zero> {
    using Low = LinearCodes<4, Zero>;
    Plane<Bits - 4> high;

    struct Slice : Low::Slice {
        typename Plane<Bits - 4>::Slice high;

        INLINE uint32_t bits(int pair, uint32_t rest) const {
            return high.insert(pair, Low::first_bit(pair % 2) + 4, Low::Slice::bits(pair, rest));
        }
    };
    INLINE Slice load() const { return {Low::load(), high.load()}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        Low::pack(source);
        high.pack([&](int pair, int member) { return source.code(pair, member) >> 4; });
    }
};

// `Format::code(block, i)` picks one of 16 signed bytes, given here plus 128, four to a word.
template <uint32_t A, uint32_t B, uint32_t C, uint32_t D>
struct TableCodes {
    static constexpr int kZero = 128;
    Plane<4> plane;

    static INLINE int first_bit(int) { return 0; }

    struct Slice : Unsigned {
        Plane<4>::Slice plane;

        // One permutation looks up four codes among eight values.
        INLINE uint32_t bits(int pair, uint32_t rest) const {
            const uint32_t word = plane.words[pair / 4];
            const int shift = pair % 4 / 2 * 16;
            const uint32_t within = (word & 0x77777777) >> shift;
            const uint32_t which = insert_masked(word >> 1, 0x44444444, 0x32103210) >> shift;
            const uint32_t values = permute(permute(A, B, within), permute(C, D, within), which);
            return spread_bytes(values, pair % 2 * 2, pair % 2 * 2 + 1, rest);
        }
    };
    INLINE Slice load() const { return {{}, plane.load()}; }

    // A word's nibbles go in the order of its values.
    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        plane.pack([&](int pair, int member) {
            const int nibble = 4 * member + pair % 4;
            return source.code(pair / 4 * 4 + nibble / 2, nibble % 2);
        });
    }
};

using Iq4Codes = TableCodes<0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5>;
