// IQ3_S: 9-bit entries of a codebook for four magnitudes each, a sign for each value, and a scale for each 32.
#include "weights/kernels.cuh"
#include "weights/scales.cuh"

constexpr int kEntries = 512;
__device__ const uint32_t kCodebook[kEntries] = {
#include "../../codebooks/iq3_s.inc"
};
__shared__ uint32_t codebook[kEntries];

struct IQ3_S {
    static constexpr int kBlockValues = 256, kBlockBytes = 110, kScaleAt = 0;
    uint2 entries[kSlices][32];  // The low eight bits, for each step's upper and lower row.
    uint8_t ninth_bits[32][kSlices];
    uint32_t signs[kSlices][32];  // Pair 0 is in the top bits of the halves.
    GroupScales<32> scales;

    struct Slice {
        uint2 entries;
        uint32_t ninth_bits, signs;
        GroupScales<32>::Slice scales;
    };
    INLINE Slice load(int slice) const {
        const int lane = lane_index();
        return {__ldg(&entries[slice][lane]), __ldg(&ninth_bits[lane][slice]), __ldg(&signs[slice][lane]),
                scales.load(slice)};
    }

    static INLINE Pair decode(const Slice& slice, int pair) {
        const int i = pair / 4 * 2 + pair % 2;
        // The ninth bits of four entries, one to a byte, for a permutation to join with the other eight.
        const uint32_t ninth = (slice.ninth_bits >> i / 4 * 4 & 15) * 0x00204081 & 0x01010101;
        const uint32_t entry = __byte_perm(i < 4 ? slice.entries.x : slice.entries.y, ninth, 0x40 + 0x11 * (i % 4)) & 511;
        const Pair magnitudes = byte_pair(codebook[entry], pair & 2, (pair & 2) + 1, 0);
        return slice.scales.apply(magnitudes, pair).flipped(slice.signs << pair);
    }

    static INLINE int group_scale(const uint8_t* block, int i) { return 1 + 2 * field<4, 1>(block + 106, i / 32); }

    INLINE void pack(const Source<IQ3_S>& source) {
        uint64_t low = 0;
        uint32_t ninth = 0, sign = 0;
        NO_UNROLL for (int pair = 0; pair < 16; ++pair) {
            const uint8_t* const block = source.block(pair % 2, 0);
            const int at = source.index(column_of(pair, 0)), i = pair / 4 * 2 + pair % 2;
            low |= uint64_t{block[2 + at / 4]} << 8 * i;
            ninth |= field<1, 1>(block + 66, at / 4) << i;
            sign |= (field<1, 1>(block + 74, at) << 15 | field<1, 1>(block + 74, at + 1) << 31) >> pair;
        }
        entries[source.slice()][lane_index()] = {static_cast<uint32_t>(low), static_cast<uint32_t>(low >> 32)};
        ninth_bits[lane_index()][source.slice()] = static_cast<uint8_t>(ninth);
        signs[source.slice()][lane_index()] = sign;
        scales.pack(source);
    }
};

template <>
INLINE void load_tables<IQ3_S>() {
    for (int i = threadIdx.x; i < kEntries; i += blockDim.x) codebook[i] = kCodebook[i];
}

FORMAT_KERNELS(IQ3_S)
