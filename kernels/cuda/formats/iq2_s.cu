// IQ2_S: 10-bit entries of a codebook for eight magnitudes each, a sign for each value, and a scale for each 16.
#include "weights/entries.cuh"
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

__device__ const Codebook<10, 8> kIq2SBook = {
#include "../../codebooks/iq2_s.inc"
};

struct IQ2_S : Quantized<SignedEntries<kIq2SBook, 3>, GroupScales<16, Odd<4>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 82;
    static INLINE uint32_t entry(const uint8_t* block, int i) {
        return block[2 + i / 8] | field<2, 1>(block + 66, i / 8) << 8;
    }
    static INLINE uint32_t signs(const uint8_t* block, int i) { return block[34 + i / 8]; }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) { return field<4, 1>(block + 74, i / 16); }
};

FORMAT_KERNELS(IQ2_S)
