// MXFP4: 32 floats of 4 bits under a power of two.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

using Fp4Codes = TableCodes<
#include "../../codebooks/mxfp4.inc"
    >;

// The power is kept from 2^-28, which rounds to zero, to 2^12, the greatest under which weights fit an f16. It is made
// as a product, so as to reach the subnormals.
struct Exponents {
    static constexpr int kGroup = 32;
    static constexpr bool kHasTerm = false;
    struct Head {};
    GroupNumbers<32, 8> sums;  // Of two f16's exponent fields.

    struct Slice {
        GroupNumbers<32, 8>::Slice sums;

        INLINE Pair factor(int step) const {
            const uint32_t lesser = sums.insert(step, 1, 5, 10, 0), excess = sums.insert(step, 0, 1, 10, 0);
            return Pair::from_halves(lesser) * Pair::from_halves(lesser + excess);
        }
    };

    template <class Part>
    static INLINE Slice load(const Head&, const Part& part) {
        return {part.scales.sums.load()};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source, Head&) {
        sums.pack(source, [](const uint8_t* block, int) -> uint32_t { return min(max(block[0] - 128, -28), 12) + 30; });
    }
};

struct MXFP4 : Quantized<Fp4Codes, Exponents> {
    static constexpr int kBlockValues = 32, kBlockBytes = 17;
    static INLINE uint32_t code(const uint8_t* block, int i) { return field<4, 16>(block + 1, i); }
};

FORMAT_KERNELS(MXFP4)
