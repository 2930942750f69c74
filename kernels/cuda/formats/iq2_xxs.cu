// IQ2_XXS: 8-bit entries of a codebook for eight magnitudes each, and a word of signs and scale for each 32.
#include "weights/entries.cuh"
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

__device__ const Codebook<8, 8> kIq2XxsBook = {
#include "../../codebooks/iq2_xxs.inc"
};

struct IQ2_XXS : Quantized<SignedEntries<kIq2XxsBook, 3>, GroupScales<32, Odd<4>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 66;
    static INLINE uint32_t entry(const uint8_t* block, int i) { return block[2 + i / 32 * 8 + i / 8 % 4]; }
    static INLINE uint32_t signs(const uint8_t* block, int i) {
        return even_signs(block + 6 + i / 32 * 8, i / 8 % 4 * 7);
    }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) { return block[9 + i / 32 * 8] >> 4; }
};

FORMAT_KERNELS(IQ2_XXS)
