// Q3_K: 256 codes of 3 bits, with a 6-bit scale for each 16.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct Q3_K : Quantized<LinearCodes<3, 4>, GroupScales<16, Less<32>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 110;
    static INLINE uint32_t unit(const uint8_t* block) { return half_at(block, 108); }
    static INLINE uint32_t code(const uint8_t* block, int i) {
        return field<2, 32>(block + 32, i) | field<1, 32>(block, i) << 2;
    }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) {
        return field<4, 8>(block + 96, i / 16) | field<2, 4>(block + 104, i / 16) << 4;
    }
};

FORMAT_KERNELS(Q3_K)
