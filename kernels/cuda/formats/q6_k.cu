// Q6_K: 256 codes of 6 bits, with a signed byte of scale for each 16.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q6_K : Quantized<LinearCodes<6, 32>, GroupScales<16, Less<128>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 210;
    static INLINE uint32_t unit(const uint8_t* block) { return half_at(block, 208); }
    static INLINE uint32_t code(const uint8_t* block, int i) {
        return field<4, 64>(block, i) | field<2, 32>(block + 128, i) << 4;
    }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) { return block[192 + i / 16] ^ 128; }
};

FORMAT_KERNELS(Q6_K)
