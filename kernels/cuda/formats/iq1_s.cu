// IQ1_S: 11-bit entries of a codebook for eight values each, and for each 32 a scale and a shift by an eighth.
#include "weights/entries.cuh"
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

__device__ const Codebook<11, 8> kIq1SBook = {
#include "../../codebooks/iq1.inc"
};

// The top bit of a group's number says whether its values shift down.
struct ShiftedScales : GroupScales<32, Odd<3>> {
    static constexpr bool kHasTerm = true;

    struct Slice : GroupScales::Slice {
        INLINE Pair term(int step) const {
            constexpr uint32_t kEighths = 0x30003000;
            return factor(step) * Pair::from_halves(numbers.insert(step, 3, 1, 15, kEighths));
        }
    };

    template <class Part>
    static INLINE Slice load(const Head& head, const Part& part) {
        return {GroupScales::load(head, part)};
    }
};

struct IQ1_S : Quantized<TernaryEntries<kIq1SBook, false>, ShiftedScales> {
    static constexpr int kBlockValues = 256, kBlockBytes = 50;
    static INLINE uint32_t entry(const uint8_t* block, int i) {
        return block[2 + i / 8] | (half_at(block, 34 + i / 32 * 2) >> i / 8 % 4 * 3 & 7) << 8;
    }
    static INLINE uint32_t group_scale(const uint8_t* block, int i) { return block[35 + i / 32 * 2] >> 4; }
};

FORMAT_KERNELS(IQ1_S)
