// Q4_K: 256 codes of 4 bits, with a scale and a minimum for each 32.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q4_K : Quantized<LinearCodes<4, 8>, ScalesAndMinimums<8>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 144;
    static INLINE uint32_t code(const uint8_t* block, int i) { return field<4, 32>(block + 16, i); }
};

FORMAT_KERNELS(Q4_K)
