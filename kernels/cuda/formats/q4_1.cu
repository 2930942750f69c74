// Q4_1: 32 codes of 4 bits, with an f16 scale and minimum.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q4_1 : Quantized<LinearCodes<4, 8>, BlockScalesAndMinimums<8>> {
    static constexpr int kBlockValues = 32, kBlockBytes = 20;
    static INLINE uint32_t code(const uint8_t* block, int i) { return field<4, 16>(block + 4, i); }
};

FORMAT_KERNELS(Q4_1)
