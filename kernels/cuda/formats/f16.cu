// F16, which F32 and BF16 matrices also become as they are packed.
#include "weights/kernels.cuh"

struct F16 {
    static constexpr int kBlockValues = 1, kBlockBytes = 2;
    Plane<16> values;

    using Slice = Plane<16>::Slice;
    INLINE Slice load(int slice) const { return values.load(slice); }
    static INLINE Pair decode(const Slice& slice, int pair) { return Pair::from_halves(slice.words[pair]); }

    static INLINE uint32_t code(const uint8_t* block, int) { return block[0] | block[1] << 8; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        values.pack(source.slice(), [&](int pair, int member) { return source.code(pair, member); });
    }
};

struct BF16 : F16 {
    static INLINE uint32_t code(const uint8_t* block, int) {
        return narrow_clamped(__uint_as_float(F16::code(block, 0) << 16), 0.0f);
    }
};

struct F32 : F16 {
    static constexpr int kBlockBytes = 4;
    static INLINE uint32_t code(const uint8_t* block, int) {
        return narrow_clamped(__uint_as_float(F16::code(block, 0) | F16::code(block + 2, 0) << 16), 0.0f);
    }
};

FORMAT_KERNELS(F16)
KERNEL(pack_BF16, Pack<BF16>)
KERNEL(pack_F32, Pack<F32>)
