// Q5_K: 256 codes of 5 bits, with a scale and a minimum for each 32.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q5_K : Quantized<LinearCodes<5, 16>, ScalesAndMinimums<16>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 176;
    static INLINE uint32_t code(const uint8_t* block, int i) {
        return field<4, 32>(block + 48, i) | field<1, 32>(block + 16, i) << 4;
    }
};

FORMAT_KERNELS(Q5_K)
