// IQ3_XXS: 8-bit entries of a codebook for four magnitudes each, and a word of signs and scale for each 32.
#include "weights/entries.cuh"
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

__device__ const Codebook<8, 4> kIq3XxsBook = {
#include "../../codebooks/iq3_xxs.inc"
};

struct IQ3_XXS : Quantized<SignedEntries<kIq3XxsBook, 2>, GroupScales<32, Odd<4>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 98;
    static INLINE uint32_t entry(const uint8_t* block, int i) { return block[2 + i / 4]; }
    static INLINE uint32_t signs(const uint8_t* block, int i) {
        return even_signs(block + 66 + i / 32 * 4, i / 8 % 4 * 7);
    }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) { return block[69 + i / 32 * 4] >> 4; }
};

FORMAT_KERNELS(IQ3_XXS)
