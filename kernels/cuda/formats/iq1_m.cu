// IQ1_M: 11-bit entries of a codebook for eight values each, shifted by an eighth, and a scale for each 16.
#include "weights/entries.cuh"
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

__device__ const Codebook<11, 8> kIq1MBook = {
#include "../../codebooks/iq1.inc"
};

struct IQ1_M : Quantized<TernaryEntries<kIq1MBook, true>, GroupScales<16, Odd<3>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 56;
    static INLINE uint32_t unit(const uint8_t* block) {
        return block[49] >> 4 | block[51] >> 4 << 4 | block[53] >> 4 << 8 | block[55] >> 4 << 12;
    }
    static INLINE uint32_t entry(const uint8_t* block, int i) {
        return block[i / 8] | field<4, 1>(block + 32, i / 8) << 8;
    }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) {
        return half_at(block, 48 + i / 64 * 2) >> i / 16 % 4 * 3 & 7;
    }
};

FORMAT_KERNELS(IQ1_M)
