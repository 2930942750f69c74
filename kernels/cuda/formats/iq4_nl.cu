// IQ4_NL: 32 codes of 4 bits that pick from 16 uneven values, under an f16 scale.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct IQ4_NL : Quantized<Iq4Codes, BlockScales> {
    static constexpr int kBlockValues = 32, kBlockBytes = 18;
    static INLINE uint32_t code(const uint8_t* block, int i) { return field<4, 16>(block + 2, i); }
};

FORMAT_KERNELS(IQ4_NL)
