// IQ2_XS: 9-bit entries of a codebook for eight magnitudes each, with seven signs, and a scale for each 16.
#include "weights/entries.cuh"
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

__device__ const Codebook<9, 8> kIq2XsBook = {
#include "../../codebooks/iq2_xs.inc"
};

struct IQ2_XS : Quantized<SignedEntries<kIq2XsBook, 3>, GroupScales<16, Odd<4>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 74;
    static INLINE uint32_t entry(const uint8_t* block, int i) { return half_at(block, 2 + i / 8 * 2) & 511; }
    static INLINE uint32_t signs(const uint8_t* block, int i) { return even_signs(block + 2 + i / 8 * 2, 9); }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) { return field<4, 1>(block + 66, i / 16); }
};

FORMAT_KERNELS(IQ2_XS)
