// IQ3_S: 9-bit entries of a codebook for four magnitudes each, a sign for each value, and a scale for each 32.
#include "weights/entries.cuh"
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

__device__ const Codebook<9, 4> kIq3SBook = {
#include "../../codebooks/iq3_s.inc"
};

struct IQ3_S : Quantized<SignedEntries<kIq3SBook, 0>, GroupScales<32, Odd<4>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 110;
    static INLINE uint32_t entry(const uint8_t* block, int i) {
        return block[2 + i / 4] | field<1, 1>(block + 66, i / 4) << 8;
    }
    static INLINE uint32_t signs(const uint8_t* block, int i) { return block[74 + i / 8]; }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) { return field<4, 1>(block + 106, i / 32); }
};

FORMAT_KERNELS(IQ3_S)
