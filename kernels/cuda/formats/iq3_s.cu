// IQ3_S: 9-bit entries of a codebook for four magnitudes each, a sign for each value, and a scale for each 32.
#include "weights/kernels.cuh"
#include "weights/quantized.cuh"

constexpr int kEntries = 512;
__device__ const uint32_t kCodebook[kEntries] = {
#include "../../codebooks/iq3_s.inc"
};
__shared__ uint32_t codebook[kEntries];

struct alignas(16) Entries {
    static constexpr int kZero = 0;
    uint2 entries[32];  // The low eight bits, for each step's upper and lower row.
    uint32_t sign_bits[32];  // Pair 0 is in the top bits of the halves.
    uint8_t ninth_bits[32];

    static INLINE int first_bit(int) { return 0; }

    struct Slice {
        uint2 entries;
        uint32_t sign_bits, ninth_bits;

        INLINE uint32_t bits(int pair, uint32_t rest) const {
            const int i = pair / 4 * 2 + pair % 2;
            // The ninth bits of four entries, one to a byte, for a permutation to join with the other eight.
            const uint32_t ninth = (ninth_bits >> i / 4 * 4 & 15) * 0x00204081 & 0x01010101;
            const uint32_t entry = permute(i < 4 ? entries.x : entries.y, ninth, 0xcc40 + 0x11 * (i % 4));
            return spread_bytes(codebook[entry], pair & 2, (pair & 2) + 1, rest);
        }
        INLINE uint32_t signs(int pair) const { return sign_bits << pair; }
    };
    INLINE Slice load() const { return {entries[lane_index()], sign_bits[lane_index()], ninth_bits[lane_index()]}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        uint64_t low = 0;
        uint32_t ninth = 0, sign = 0;
        NO_UNROLL for (int pair = 0; pair < 16; ++pair) {
            const uint8_t* const block = source.block(pair % 2, 0);
            const int at = source.index(column_of(pair, 0)), i = pair / 4 * 2 + pair % 2;
            low |= uint64_t{block[2 + at / 4]} << 8 * i;
            ninth |= field<1, 1>(block + 66, at / 4) << i;
            sign |= (field<1, 1>(block + 74, at) << 15 | field<1, 1>(block + 74, at + 1) << 31) >> pair;
        }
        entries[lane_index()] = {static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32)};
        ninth_bits[lane_index()] = static_cast<uint8_t>(ninth);
        sign_bits[lane_index()] = sign;
    }
};

struct IQ3_S : Quantized<Entries, GroupScales<32>> {
    static constexpr int kBlockValues = 256, kBlockBytes = 110, kScaleAt = 0;
    static INLINE int group_scale(const uint8_t* block, int i) { return 1 + 2 * field<4, 1>(block + 106, i / 32); }
};

template <>
INLINE void load_tables<IQ3_S>() {
    for (int i = threadIdx.x; i < kEntries; i += blockDim.x) codebook[i] = kCodebook[i];
}

FORMAT_KERNELS(IQ3_S)
