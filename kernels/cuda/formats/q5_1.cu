// Q5_1: 32 codes of 5 bits, with an f16 scale and minimum.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q5_1 : Quantized<LinearCodes<5, 16>, BlockScalesAndMinimums<16>> {
    static constexpr int kBlockValues = 32, kBlockBytes = 24;
    static INLINE uint32_t code(const uint8_t* block, int i) {
        return field<4, 16>(block + 8, i) | field<1, 1>(block + 4, i) << 4;
    }
};

FORMAT_KERNELS(Q5_1)
