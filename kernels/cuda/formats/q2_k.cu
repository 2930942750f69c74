// Q2_K: 256 codes of 2 bits, with a 4-bit scale and a 4-bit minimum for each 16, under an f16 each.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

constexpr int kMiddle = 2;

struct NibbleScalesAndMinimums {
    static constexpr int kGroup = 16;
    static constexpr bool kHasTerm = true;
    struct Head {
        uint2 units[8];
    };
    GroupNumbers<16, 8> numbers;

    struct Slice {
        uint2 units;
        GroupNumbers<16, 8>::Slice numbers;

        INLINE Pair factor(int step) const { return numbers.integer(step, 0, 4, 0) * Pair::from_halves(units.x); }
        INLINE Pair term(int step) const {
            return centring_term(numbers.integer(step, 0, 4, 0), Pair::from_halves(units.x), kMiddle,
                                 numbers.integer(step, 4, 4, 0), Pair::from_halves(units.y));
        }
    };

    template <class Part>
    static INLINE Slice load(const Head& head, const Part& part) {
        return {head.units[quad_index()], part.scales.numbers.load()};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source, Head& head) {
        if (lane_in_quad() == 0 && source.slice() == 0)
            head.units[quad_index()] = {source.halves(0, 80), source.halves(0, 82)};
        numbers.pack(source, [](const uint8_t* block, int i) -> uint32_t { return block[i / 16]; });
    }
};

struct Q2_K : Quantized<LinearCodes<2, kMiddle>, NibbleScalesAndMinimums> {
    static constexpr int kBlockValues = 256, kBlockBytes = 84;
    static INLINE uint32_t code(const uint8_t* block, int i) { return field<2, 32>(block + 16, i); }
};

FORMAT_KERNELS(Q2_K)
