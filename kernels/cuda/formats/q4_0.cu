// Q4_0: 32 codes of 4 bits under an f16 scale.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q4_0 : Quantized<LinearCodes<4, 8>, BlockScales> {
    static constexpr int kBlockValues = 32, kBlockBytes = 18;
    static INLINE uint32_t code(const uint8_t* block, int i) { return field<4, 16>(block + 2, i); }
};

FORMAT_KERNELS(Q4_0)
