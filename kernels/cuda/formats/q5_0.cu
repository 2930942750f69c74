// Q5_0: 32 codes of 5 bits under an f16 scale.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q5_0 : Quantized<LinearCodes<5, 16>, BlockScales> {
    static constexpr int kBlockValues = 32, kBlockBytes = 22;
    static INLINE uint32_t code(const uint8_t* block, int i) {
        return field<4, 16>(block + 6, i) | field<1, 1>(block + 2, i) << 4;
    }
};

FORMAT_KERNELS(Q5_0)
