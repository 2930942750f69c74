// The ways in which formats store a slice's codes.
//
// Each has a `Slice` in registers, whose `bits(pair, rest)` puts two unsigned integers into the halves of `rest`,
// from `first_bit(row)` on. A value is its integer less `kZero`. Codebooks are in entries.cuh.
#pragma once

#include "weights/tile.cuh"

// Defaults, for codes to override.
struct PlainCodes {
    static constexpr bool kHasSigns = false;
    static constexpr int kTableBytes = 0;  // Of shared memory, which `load_table(threads)` fills.
};

// `Format::code(block, i)` as it is, in 2 to 8 bits. Those beyond a power of two lie apart.
template <int Bits, int Zero, bool Apart = (Bits & (Bits - 1)) != 0>
struct LinearCodes : PlainCodes {
    static constexpr int kZero = Zero;
    Plane<Bits> plane;

    // Every other code is used where it lies, which saves a shift.
    static INLINE int first_bit(int row) { return Bits <= 4 ? 4 * row : 0; }

    struct Slice {
        typename Plane<Bits>::Slice plane;

        INLINE uint32_t bits(int pair, uint32_t rest) const { return plane.insert(pair, first_bit(pair % 2), rest); }
    };
    INLINE Slice load() const { return {plane.load()}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        plane.pack([&](int pair, int member) { return source.code(pair, member); });
    }
};

template <int Bits, int Zero>
    struct LinearCodes<Bits, Zero, true> : LinearCodes < Bits<4 ? 2 : 4, Zero> {
    static constexpr int kLowBits = Bits < 4 ? 2 : 4;
    using Low = LinearCodes<kLowBits, Zero>;
    Plane<Bits - kLowBits> high;

    struct Slice : Low::Slice {
        typename Plane<Bits - kLowBits>::Slice high;

        INLINE uint32_t bits(int pair, uint32_t rest) const {
            return high.insert(pair, Low::first_bit(pair % 2) + kLowBits, Low::Slice::bits(pair, rest));
        }
    };
    INLINE Slice load() const { return {Low::load(), high.load()}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        Low::pack(source);
        high.pack([&](int pair, int member) { return source.code(pair, member) >> kLowBits; });
    }
};

// `Format::code(block, i)` picks one of 16 signed bytes.
template <int... Values>
struct TableCodes : PlainCodes {
    static constexpr int kZero = 128;
    Plane<4> plane;

    // Four of the values, plus kZero.
    static INLINE uint32_t table(int word) {
        constexpr uint32_t kBytes[16] = {(Values + kZero)...};
        return kBytes[4 * word] | kBytes[4 * word + 1] << 8 | kBytes[4 * word + 2] << 16 | kBytes[4 * word + 3] << 24;
    }

    static INLINE int first_bit(int) { return 0; }

    struct Slice {
        Plane<4>::Slice plane;

        // One permutation looks up four codes among eight values.
        INLINE uint32_t bits(int pair, uint32_t rest) const {
            const uint32_t word = plane.words[pair / 4];
            const int shift = pair % 4 / 2 * 16;
            const uint32_t within = (word & 0x77777777) >> shift;
            const uint32_t which = insert_masked(word >> 1, 0x44444444, 0x32103210) >> shift;
            const uint32_t values =
                permute(permute(table(0), table(1), within), permute(table(2), table(3), within), which);
            return spread_bytes(values, pair % 2 * 2, pair % 2 * 2 + 1, rest);
        }
    };
    INLINE Slice load() const { return {plane.load()}; }

    // A word's nibbles go in the order of its values.
    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        plane.pack([&](int pair, int member) {
            const int nibble = 4 * member + pair % 4;
            return source.code(pair / 4 * 4 + nibble / 2, nibble % 2);
        });
    }
};

using Iq4Codes = TableCodes<
#include "../../codebooks/iq4.inc"
    >;
