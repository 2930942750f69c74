// Q8_0: 32 signed bytes under an f16 scale.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q8_0 : Quantized<LinearCodes<8, 128>, BlockScales> {
    static constexpr int kBlockValues = 32, kBlockBytes = 34;
    static INLINE uint32_t code(const uint8_t* block, int i) { return block[2 + i] ^ 128; }
};

FORMAT_KERNELS(Q8_0)
