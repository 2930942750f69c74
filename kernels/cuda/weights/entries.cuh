// Codes (see codes.cuh) that are entries of a codebook, which a block of threads keeps in shared memory.
//
// In each step a lane has four consecutive values, a *quad*, of each of two rows: eight quads in a slice. An entry is
// one quad, or two that go to neighbouring lanes.
#pragma once

#include "weights/codes.cuh"

// A list from kernels/codebooks.
template <int IndexBits, int EntryValues>
struct Codebook {
    static constexpr int kIndexBits = IndexBits, kEntryQuads = EntryValues / 4, kQuads = kEntryQuads << IndexBits;
    alignas(16) int8_t levels[8];
    alignas(16) uint16_t quads[kQuads];
};

template <int Bytes>
INLINE void* table_room() {
    __shared__ uint4 room[Bytes / 16];
    return room;
}

// In a kernel that takes several formats in turn, their tables share room of this size.
#ifndef COMMON_TABLE_BYTES
#define COMMON_TABLE_BYTES 0
#endif

template <class Table>
INLINE Table& shared_table() {
    return *static_cast<Table*>(table_room<larger(sizeof(Table), COMMON_TABLE_BYTES)>());
}

INLINE int quad_of(int pair) { return pair / 4 * 2 + pair % 2; }
INLINE int first_pair_of(int quad) { return quad / 2 * 4 + quad % 2; }

// The eight `Format::entry(block, i)` of each `Lanes` lanes, of 8 to 12 bits, end to end.
template <int Bits, int Lanes>
struct Indices {
    static constexpr int kOwners = 32 / Lanes;
    alignas(16) uint8_t bytes[kOwners * Bits];  // Everyone's first eight, then four, two and one more as needed.

    // This lane's piece of that size.
    template <class Piece>
    static INLINE int place() {
        const int before = sizeof(Piece) == 8 ? 0 : Bits & ~(2 * sizeof(Piece) - 1);
        return kOwners * before + lane_index() / Lanes * sizeof(Piece);
    }

    template <class Piece>
    INLINE Piece get() const {
        return Bits & sizeof(Piece) ? *reinterpret_cast<const Piece*>(bytes + place<Piece>()) : Piece{};
    }

    template <class Piece>
    INLINE void put(Piece piece) {
        if (Bits & sizeof(Piece)) *reinterpret_cast<Piece*>(bytes + place<Piece>()) = piece;
    }

    struct Slice {
        uint32_t words[3];

        // An index from bit `at` on, with others' bits around it.
        INLINE uint32_t shifted(int quad, int at) const {
            const int first = quad * Bits, word = first / 32, shift = first % 32 - at;
            if (shift < 0) return words[word] << -shift;
            return first % 32 + Bits > 32 ? __funnelshift_r(words[word], words[word + 1], shift) : words[word] >> shift;
        }

        // This lane's quad of an entry. It takes one shift and one mask to make the address.
        template <class Quad, int Quads>
        INLINE uint32_t look_up(const Quad (&table)[Quads], int quad) const {
            constexpr int kEntryBytes = sizeof(Quad) * Lanes, kMask = sizeof table - kEntryBytes;
            const uint32_t own = lane_index() % Lanes * sizeof(Quad);
            const uint32_t offset = insert_masked(shifted(quad, kEntryBytes == 8 ? 3 : 2), kMask, own);
            return *reinterpret_cast<const Quad*>(reinterpret_cast<const uint8_t*>(table) + offset);
        }
    };

    INLINE Slice load() const {
        const uint2 first = get<uint2>();
        return {{first.x, first.y, get<uint32_t>() | get<uint16_t>() | uint32_t{get<uint8_t>()} << (Bits & 2) * 8}};
    }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        if (lane_index() % Lanes) return;
        uint64_t first = 0;
        uint32_t tail = 0;
        NO_UNROLL for (int quad = 7; quad >= 0; --quad) {
            tail = tail << Bits | static_cast<uint32_t>(first >> (64 - Bits));
            first = first << Bits |
                    Format::entry(source.block(quad % 2, 0), source.index(column_of(first_pair_of(quad), 0)));
        }
        put(first), put(tail), put(static_cast<uint16_t>(tail)), put(static_cast<uint8_t>(tail >> (Bits & 2) * 8));
    }
};

// The signs of eight values, from seven bits that start at bit `first`: the count of negative values is even.
INLINE uint32_t even_signs(const uint8_t* bytes, int first) {
    const uint32_t seven = (bytes[first / 8] | bytes[(first + 6) / 8] << 8) >> first % 8 & 127;
    return seven | (__popc(seven) & 1) << 7;
}

// Magnitudes with `FractionBits`, and `Format::signs(block, i)` for the eight values around `i`. Were the fraction in
// the scales, small ones would lose bits as subnormals.
template <const auto& Book, int FractionBits>
struct SignedEntries {
    static constexpr bool kHasSigns = true;
    static constexpr int kZero = 0, kTableBytes = 4 * Book.kQuads;
    using Entries = Indices<Book.kIndexBits, Book.kEntryQuads>;
    Entries entries;
    uint32_t sign_bits[32];  // Quad 0 is in the top bits of the bytes: the front pair's in bytes 1 and 3.

    static INLINE int first_bit(int) { return FractionBits; }

    // A byte for each magnitude.
    static INLINE auto& table() { return shared_table<uint32_t[Book.kQuads]>(); }

    static INLINE void load_table(int threads) {
        const uint2 levels = *reinterpret_cast<const uint2*>(Book.levels);
        const auto widened = [&](uint32_t nibbles) { return permute(levels.x, levels.y, nibbles); };
        NO_UNROLL for (int i = threadIdx.x; i < Book.kQuads / 4; i += threads) {
            const uint2 four = reinterpret_cast<const uint2*>(Book.quads)[i];
            reinterpret_cast<uint4*>(table())[i] = {widened(four.x), widened(four.x >> 16), widened(four.y),
                                                    widened(four.y >> 16)};
        }
    }

    struct Slice {
        typename Entries::Slice entries;
        uint32_t sign_bits;

        INLINE uint32_t magnitudes(int pair) const { return entries.look_up(table(), quad_of(pair)); }
        INLINE uint32_t bits(int pair, uint32_t rest) const {
            return spread_bytes(magnitudes(pair), pair & 2, (pair & 2) + 1, rest);
        }

        // In bits 15 and 31.
        INLINE uint32_t signs(int pair) const { return sign_bits << (quad_of(pair) + (pair & 2) * 4); }

        // Both at once. One mask isolates the signs of two pairs.
        INLINE uint32_t signed_bits(int pair) const {
            return permute(magnitudes(pair), sign_bits << quad_of(pair) & 0x80808080, pair & 2 ? 0x6342 : 0x7150);
        }
    };
    INLINE Slice load() const { return {entries.load(), sign_bits[lane_index()]}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        entries.pack(source);
        uint32_t word = 0;
        NO_UNROLL for (int pair = 0; pair < 4 * kSteps; ++pair) {
            const int at = source.index(column_of(pair, 0));
            const uint32_t two = Format::signs(source.block(pair % 2, 0), at) >> at % 8;
            word |= ((two & 1) << 15 | (two & 2) << 30) >> (quad_of(pair) + (pair & 2) * 4);
        }
        sign_bits[lane_index()] = word;
    }
};

// Values of -1, 0 or 1. If `Shifted`, they go up by an eighth, or down where the bit above their index is set.
template <const auto& Book, bool Shifted>
struct TernaryEntries : PlainCodes {
    static constexpr int kZero = 2, kTableBytes = sizeof Book.quads;
    using Entries = Indices<Book.kIndexBits + Shifted, Book.kEntryQuads>;
    Entries entries;

    static INLINE int first_bit(int) { return 3; }

    // As the codebook has them: with a byte for each value, it would crowd shared memory.
    static INLINE auto& table() { return shared_table<uint16_t[Book.kQuads]>(); }

    static INLINE void load_table(int threads) {
        NO_UNROLL for (int i = threadIdx.x; i < kTableBytes / 16; i += threads) {
            reinterpret_cast<uint4*>(table())[i] = reinterpret_cast<const uint4*>(Book.quads)[i];
        }
    }

    struct Slice {
        typename Entries::Slice entries;

        INLINE uint32_t bits(int pair, uint32_t rest) const {
            constexpr uint32_t kLevels = 0x181008, kEighths = 0x010101;
            const int quad = quad_of(pair), flag = (quad + 1) * (Book.kIndexBits + Shifted) - 1;
            const bool down = entries.words[flag / 32] & 1u << flag % 32;
            const uint32_t levels = !Shifted ? kLevels : down ? kLevels - kEighths : kLevels + kEighths;
            return spread_bytes(permute(levels, 0, entries.look_up(table(), quad)), pair & 2, (pair & 2) + 1, rest);
        }
    };
    INLINE Slice load() const { return {entries.load()}; }

    template <class Format>
    INLINE void pack(const Source<Format>& source) {
        entries.pack(source);
    }
};
