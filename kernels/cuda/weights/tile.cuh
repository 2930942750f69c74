// How weights lie on the GPU, and the parts that formats are made of.
//
// A matrix is repacked at load into tiles of 16 rows × 256 columns, one row of tiles after another. A tile has four
// slices of 64 columns, and a slice four steps of 16: one Fragment each. Within a slice, a lane's 16 pairs lie
// together, so that it gets them with aligned loads and no shuffles.
//
// A format is the struct of its tile: a `Head` that all slices share, then a `Part` for each. Most derive from
// Quantized (quantized.cuh), which lists what else kernels expect of one.
#pragma once

#include "primitives/tensor.cuh"

constexpr int kTileRows = 16, kTileColumns = 256, kSlices = 4, kSliceColumns = 64, kSteps = 4;

template <class Format>
INLINE Fragment decode_step(const typename Format::Slice& slice, int step) {
    Fragment fragment;
    UNROLL for (int i = 0; i < 4; ++i)
        fragment.pairs[i] = Format::decode(slice, 4 * step + i);
    return fragment;
}

// The first `Threads` threads fill the shared tables of a format that has any. A barrier must follow.
template <class Format, int Threads>
INLINE void load_tables() {
    if constexpr (Format::kTableBytes > 0) Format::Codes::load_table(Threads);
}

// The column in its slice of a lane's value. Its row is `pair % 2`.
INLINE int column_of(int pair, int member) { return pair / 4 * 16 + lane_in_quad() * 4 + (pair & 2) + member; }

__device__ const uint8_t kZeroBlock[256] = {};

// The two bytes at `at`, which need not be aligned.
INLINE uint32_t half_at(const uint8_t* bytes, int at) { return bytes[at] | bytes[at + 1] << 8; }

// What a packing thread sees of the file: one slice of its quad's two rows. Past the matrix's edges, blocks are zero.
template <class Format>
struct Source {
    const uint8_t *upper, *lower;
    uint32_t first_column, columns;

    INLINE int slice() const { return first_column / kSliceColumns % kSlices; }
    INLINE int index(int column) const { return (first_column + column) % Format::kBlockValues; }
    INLINE const uint8_t* block(int row, int column) const {
        const uint8_t* const start = row ? lower : upper;
        const bool is_past_end = Format::kBlockValues < kSliceColumns && first_column + column >= columns;
        if (!start || is_past_end) return kZeroBlock;
        return start + (first_column + column) / Format::kBlockValues * Format::kBlockBytes;
    }

    INLINE uint32_t code(int pair, int member) const {
        const int column = column_of(pair, member);
        return Format::code(block(pair % 2, column), index(column));
    }

    // `get(block, index)` of both rows, in the halves of a word.
    template <class Get>
    INLINE uint32_t of_rows(int column, Get get) const {
        return get(block(0, column), index(column)) | get(block(1, column), index(column)) << 16;
    }

    INLINE uint32_t halves(int column, int at) const {
        return of_rows(column, [&](const uint8_t* block, int) { return half_at(block, at); });
    }
};

// Field `i` of a file's bit fields, which fill runs of `Run` bytes: the lowest field of each byte first.
template <int Bits, int Run>
INLINE uint32_t field(const uint8_t* bytes, int i) {
    constexpr int kPerByte = 8 / Bits;
    return bytes[i / (Run * kPerByte) * Run + i % Run] >> (i / Run % kPerByte * Bits) & ((1 << Bits) - 1);
}

// Two bytes of a word, each under the high byte of a half of `carrier`.
INLINE uint32_t spread_bytes(uint32_t word, int first, int second, uint32_t carrier) {
    return __byte_perm(word, carrier, 0x5050 | second << 8 | first);
}

// Adds `width` bits of each half of a word, from bit `from` on, to `rest`, starting at bit `at` of each half.
INLINE uint32_t move_bits(uint32_t word, int from, int width, int at, uint32_t rest) {
    if (width == 8 && at == 0) return spread_bytes(word, from / 8, from / 8 + 2, rest);
    return insert_masked(from < at ? word << (at - from) : word >> (from - at), 0x00010001u * ((1 << width) - 1) << at,
                         rest);
}

// `Bits` bits of each value of a slice. The members of a pair have the same place in the two halves of a word.
template <int Bits>
struct alignas(16) Plane {
    static constexpr int kVector = smaller(Bits, 4), kPairsPerWord = 16 / Bits;
    uint32_t words[Bits / kVector][32][kVector];

    // Neighbouring pairs lie four bits apart, so that one shift serves both.
    static INLINE int position(int pair) {
        const int i = pair % kPairsPerWord;
        return Bits > 4 ? i * Bits : i % 2 * 4 + i / 2 * Bits % 4 + i / 2 * Bits / 4 * 8;
    }

    struct Slice {
        uint32_t words[Bits];

        // Adds a pair's bits to `rest`, starting at bit `at` of each half.
        INLINE uint32_t insert(int pair, int at, uint32_t rest) const {
            return move_bits(words[pair / kPairsPerWord], position(pair), Bits, at, rest);
        }
    };

    INLINE Slice load() const {
        Slice out;
        UNROLL for (int i = 0; i < Bits; i += kVector) {
            const uint32_t* const from = words[i / kVector][lane_index()];
            if constexpr (kVector == 4) {
                const uint4 four = *reinterpret_cast<const uint4*>(from);
                out.words[i] = four.x, out.words[i + 1] = four.y, out.words[i + 2] = four.z, out.words[i + 3] = four.w;
            } else if constexpr (kVector == 2) {
                const uint2 two = *reinterpret_cast<const uint2*>(from);
                out.words[0] = two.x, out.words[1] = two.y;
            } else {
                out.words[0] = *from;
            }
        }
        return out;
    }

    // Stores the low bits of each `code(pair, member)`.
    template <class Code>
    INLINE void pack(Code code) {
        NO_UNROLL for (int i = 0; i < Bits; ++i) {
            uint32_t word = 0;
            NO_UNROLL for (int value = 0; value < 2 * kPairsPerWord; ++value) {
                const int pair = i * kPairsPerWord + value / 2, member = value % 2;
                word |= (code(pair, member) & ((1 << Bits) - 1)) << (position(pair) + 16 * member);
            }
            words[i / kVector][lane_index()][i % kVector] = word;
        }
    }
};
