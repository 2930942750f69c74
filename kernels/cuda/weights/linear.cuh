// Formats whose values are a scaled `code - Zero`. Such a format adds only its block's size and `code(block, i)`.
#pragma once

#include "weights/scales.cuh"

// Codes of 4 or 8 bits are one plane. Those of 5 or 6 have a second, for the bits above the fourth.
template <int Bits, bool = Bits % 4 == 0>
struct Codes {
    Plane<Bits> plane;

    using Slice = typename Plane<Bits>::Slice;
    INLINE Slice load(int slice) const { return plane.load(slice); }

    template <class Code>
    INLINE void pack(int slice, Code code) {
        plane.pack(slice, code);
    }
};

template <int Bits>
struct Codes<Bits, false> {
    Plane<4> low;
    Plane<Bits - 4> high;

    struct Slice {
        Plane<4>::Slice low;
        typename Plane<Bits - 4>::Slice high;

        INLINE uint32_t insert(int pair, int at, uint32_t rest) const {
            return high.insert(pair, at + 4, low.insert(pair, at, rest));
        }
    };
    INLINE Slice load(int slice) const { return {low.load(slice), high.load(slice)}; }

    template <class Code>
    INLINE void pack(int slice, Code code) {
        low.pack(slice, code);
        high.pack(slice, [&](int pair, int member) { return code(pair, member) >> 4; });
    }
};

template <int Bits, int Zero, class Scales>
struct Linear {
    Codes<Bits> codes;
    Scales scales;

    struct Slice {
        typename Codes<Bits>::Slice codes;
        typename Scales::Slice scales;
    };
    INLINE Slice load(int slice) const { return {codes.load(slice), scales.load(slice)}; }

    static INLINE Pair decode(const Slice& slice, int pair) {
        const int at = Bits < 8 ? pair % 2 * 4 : 0;  // Every other nibble is used where it lies.
        return slice.scales.apply(Pair::integers(slice.codes.insert(pair, at, Pair::carrier(at)), at, Zero), pair);
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        codes.pack(source.slice(), [&](int pair, int member) { return source.code(pair, member); });
        scales.pack(source);
    }
};
