// IQ4_XS: 256 codes of 4 bits that pick from 16 uneven values, with a 6-bit scale for each 32.
#include "weights/kernels.cuh"
#include "weights/scales.cuh"

struct IQ4_XS {
    static constexpr int kBlockValues = 256, kBlockBytes = 136, kScaleAt = 0;
    Plane<4> codes;
    GroupScales<32> scales;

    struct Slice {
        Plane<4>::Slice codes;
        GroupScales<32>::Slice scales;
    };
    INLINE Slice load(int slice) const { return {codes.load(slice), scales.load(slice)}; }

    static INLINE Pair decode(const Slice& slice, int pair) {
        // The 16 values plus 128, a byte each. One permutation looks up four codes among eight of them.
        constexpr uint32_t kValues[4] = {0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5};
        const uint32_t word = slice.codes.words[pair / 4];
        const int shift = pair % 4 / 2 * 16;
        const uint32_t within = (word & 0x77777777) >> shift;
        const uint32_t which = insert_masked(word >> 1, 0x44444444, 0x32103210) >> shift;
        const uint32_t values =
            __byte_perm(__byte_perm(kValues[0], kValues[1], within), __byte_perm(kValues[2], kValues[3], within), which);
        return slice.scales.apply(byte_pair(values, pair % 2 * 2, pair % 2 * 2 + 1, 128), pair);
    }

    static INLINE uint32_t code(const uint8_t* block, int i) { return field<4, 16>(block + 8, i); }
    static INLINE int group_scale(const uint8_t* block, int i) {
        return static_cast<int>(field<4, 1>(block + 4, i / 32) | field<2, 1>(block + 2, i / 32) << 4) - 32;
    }

    INLINE void pack(const Source<IQ4_XS>& source) {
        // A word's nibbles go in the order of its values.
        codes.pack(source.slice(), [&](int pair, int member) {
            const int nibble = 4 * member + pair % 4;
            return source.code(pair / 4 * 4 + nibble / 2, nibble % 2);
        });
        scales.pack(source);
    }
};

FORMAT_KERNELS(IQ4_XS)
