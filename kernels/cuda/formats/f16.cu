// The kernels of F16, whose layout is in a header because every chain of matvecs takes it too.
#include "formats/f16.cuh"
#include "weights/kernels.cuh"

struct BF16 : F16 {
    static INLINE uint32_t code(const uint8_t* block, int) {
        return narrow_clamped(__uint_as_float(F16::code(block, 0) << 16));
    }
};

struct F32 : F16 {
    static constexpr int kBlockBytes = 4;
    static INLINE uint32_t code(const uint8_t* block, int) {
        return narrow_clamped(__uint_as_float(F16::code(block, 0) | F16::code(block + 2, 0) << 16));
    }
};

FORMAT_KERNELS(F16)
KERNEL(pack_BF16, Pack<BF16>)
KERNEL(pack_F32, Pack<F32>)
