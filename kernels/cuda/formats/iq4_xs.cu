// IQ4_XS: 256 codes of 4 bits that pick from 16 uneven values, with a 6-bit scale for each 32.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

struct IQ4_XS : Quantized<Iq4Codes, GroupScales<32, Less<32>>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 136;
    static INLINE uint32_t code(const uint8_t* block, int i) { return field<4, 16>(block + 8, i); }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) {
        return field<4, 1>(block + 4, i / 32) | field<2, 1>(block + 2, i / 32) << 4;
    }
};

FORMAT_KERNELS(IQ4_XS)
