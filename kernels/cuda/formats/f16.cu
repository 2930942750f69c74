// F16, which F32 and BF16 matrices also become as they are packed.
#include "weights/kernels.cuh"

// It has the members of a Quantized format, with nothing to scale.
struct F16 {
    static constexpr int kBlockValues = 1, kBlockBytes = 2, kTableBytes = 0;
    using Codes = Plane<16>;
    using Slice = Codes::Slice;
    struct Head {};
    struct Part {
        Codes codes;
    };
    struct Scales {
        static constexpr int kGroup = 32;
        struct Slice {};
        static INLINE Slice load(const F16&, const Part&) { return {}; }
    };
    Part parts[kSlices];

    template <class AnyHead>
    static INLINE Slice load(const AnyHead&, const Part& part) {
        return part.codes.load();
    }

    static INLINE Pair bare(const Slice& slice, int pair) { return Pair::from_halves(slice.words[pair]); }

    // The product gives wgmma registers of its own. It may still be reading them when the next slice is loaded.
    static INLINE Pair decode(const Slice& slice, int pair) {
        return HAS_WARPGROUPS ? bare(slice, pair) * Pair::power_of_two(1) : bare(slice, pair);
    }

    static INLINE float2 weigh(Scales::Slice, const float2 (&products)[kSteps], const float*) {
        return {products[0].x + products[2].x, products[0].y + products[2].y};
    }

    static INLINE uint32_t code(const uint8_t* block, int) { return half_at(block, 0); }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        parts[source.slice()].codes.pack([&](int pair, int member) { return source.code(pair, member); });
    }
};

struct BF16 : F16 {
    static INLINE uint32_t code(const uint8_t* block, int) {
        return narrow_clamped(__uint_as_float(F16::code(block, 0) << 16));
    }
};

struct F32 : F16 {
    static constexpr int kBlockBytes = 4;
    static INLINE uint32_t code(const uint8_t* block, int) {
        return narrow_clamped(__uint_as_float(F16::code(block, 0) | F16::code(block + 2, 0) << 16));
    }
};

FORMAT_KERNELS(F16)
KERNEL(pack_BF16, Pack<BF16>)
KERNEL(pack_F32, Pack<F32>)
