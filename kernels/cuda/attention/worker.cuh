// A warp's work on a prompt: its running attention for 16 queries (or one, without tensor cores), and its share of
// bringing stages of `kPages` pages into shared memory.
#pragma once

#include "attention/running.cuh"

constexpr int kPromptThreads = 256;

#if !HAS_WARPGROUPS

template <int Size, class Warps = Crew<Size == kLatent ? 4
                                       : Size == 512   ? 2
                                                       : 1>>
struct PromptWorker : RunningAttention<Size, 2, Warps> {
    using Sharing = Warps;
    static constexpr int kPages = Size == kLatent ? 2 : larger(1, smaller(4, (HAS_ASYNC_COPY ? 512 : 256) / Size));
    // Older cards have no room for two stages of wide heads, and read those straight from the cache.
    static constexpr int kStages = HAS_ASYNC_COPY || Size < 512 ? 2 : 0, kAhead = 1, kBlocksPerSm = 1;

    static INLINE const uint4* source(const Page<Size>* pages, int chunk) {
        return reinterpret_cast<const uint4*>(pages) + chunk * kPromptThreads + threadIdx.x;
    }
    static INLINE int destination(int chunk) { return chunk * kPromptThreads + threadIdx.x; }
    static INLINE void await_stage() { __syncthreads(); }

    // `seen` is whether any of the warp's queries sees any of it. `go_on` starts the next copy.
    template <class GoOn>
    INLINE void add_stage(const void* stage, int first, bool seen, const int (&last)[PromptWorker::kOwn], int window,
                          GoOn go_on) {
        go_on();
        if (seen) this->template add<kPages>(static_cast<const Page<Size>*>(stage), first, last, window);
    }
};

#else

// Four warps multiply together, and read each stage only once. A stage is tiles with rows of 128 bytes, as
// `describe_tile` wants them, each four steps of 16 values wide:
// - keys have a row for each position, and a step for each 16 values of the head;
// - values have a row for each of the 64 values of a piece of the head, and a step for each page of each piece;
// - a latent head's keys are read a second time, turned around, so that each of their tiles is a piece.
template <int Size, class Warps = Crew<Size<512 ? 1 : 2>> struct PromptWorker : Softmax<2> {
    using Sharing = Warps;
    static constexpr int kPages = Size < 256 ? 4 : 2, kBlocksPerSm = Size == 64 ? 2 : 1;
    // The values of one stage are still being read when the next begins.
    static constexpr int kStages = Size == 512 ? 3 : 4, kAhead = kStages - 2;
    static constexpr int kSteps = Size / 16 / Warps::kWarps,
                         kPieces = smaller(Size, kLatentValues) / 64 / Warps::kWarps;
    static constexpr int kKeyChunks = Size / 64 * kPages / 2;
    // In 16 bytes, as descriptors count.
    static constexpr int kKeyTile = 8 * kPages * kPagePositions, kValueTile = 8 * 64, kStep = 2;

    // Where both products have one shape, ptxas 12.8 and 13.0 put the powers in the registers of queries that are
    // still needed. So those are kept in shared memory, and fetched for each stage.
    static constexpr bool kRefetches = Size == 64;

    const int member = Warps::member();
    Fragment queries[kSteps];
    float sums[kPieces][8][4] = {};

    // A page stores each 16 values with a lane's four together. This is the one that comes at `place` in such a run.
    static INLINE int stored_at(int place) { return place / 4 * 2 + place % 2 + place / 2 % 2 * 8; }
    static INLINE int pair_at(int n) { return n / 2 * 16 + stored_at(n % 2 * 8 + 2 * lane_in_quad()); }

    // The members of a crew take every other two steps.
    INLINE int step_of(int own) const { return own / 2 * 2 * Warps::kWarps + own % 2 + 2 * member; }

    // A warp copies 16 rows of one step, in an order that spreads over the banks. Keys take the order in which the
    // values have their positions.
    static INLINE int own_row() { return threadIdx.x / 2 % 4 * 2 + threadIdx.x / 8 % 2 + threadIdx.x / 16 % 2 * 8; }

    static INLINE const uint4* source(const Page<Size>* pages, int chunk) {
        const int step = threadIdx.x / 32 % 4, later = threadIdx.x / 128;
        const auto in = [](const void* run, int row) {
            return static_cast<const uint4*>(run) + 2 * row + threadIdx.x % 2;
        };
        if constexpr (Size != kLatent) {
            if (const int own = chunk - kKeyChunks; own >= 0) {
                const int piece = (own / 2 * 4 + step) / kPages;
                return in(pages[step % kPages].values[4 * piece + own % 2 * 2 + later], own_row());
            }
        }
        return in(pages[chunk % (kPages / 2) * 2 + later].keys[chunk / (kPages / 2) * 4 + step], stored_at(own_row()));
    }

    static INLINE int destination(int chunk) {
        const int row = threadIdx.x / 128 * 16 + own_row();
        return chunk * kPromptThreads + 8 * row + ((threadIdx.x / 32 % 4 * kStep + threadIdx.x % 2) ^ row % 8);
    }

    static INLINE void await_stage() {
        warpgroup_publish();
        __syncthreads();
    }

    static INLINE uint4& kept(int own) {
        __shared__ uint4 fragments[kSteps][kPromptThreads];
        return fragments[own][threadIdx.x];
    }

    INLINE void start(int i, const uint32_t* query) {
        UNROLL for (int own = 0; own < kSteps; ++own) {
            UNROLL for (int half = 0; half < 2; ++half) {
                const uint32_t halves = query[8 * step_of(own) + pair_at(half) / 2];
                if constexpr (kRefetches) reinterpret_cast<uint32_t*>(&kept(own))[2 * half + i] = halves;
                else queries[own].pairs[2 * half + i] = {halves};
            }
        }
    }

    template <class GoOn>
    INLINE void add_stage(const void* stage, int first, bool, const int (&last)[2], int window, GoOn go_on) {
        const uint64_t tiles = describe_tile(stage);
        float scores[2 * kPages][4];
        if constexpr (kRefetches) {
            await_sums();  // Which frees the registers of the powers.
            UNROLL for (int own = 0; own < kSteps; ++own) {
                const uint4 four = kept(own);
                queries[own] = {{{four.x}, {four.y}, {four.z}, {four.w}}};
            }
        }
        warpgroup_begin();
        warpgroup_mma<kFresh>(scores, queries[0], tiles + 2 * member * kStep);
        UNROLL for (int own = 1; own < kSteps; ++own) {
            const int step = own / 2 * 2 * Warps::kWarps + own % 2;
            warpgroup_mma(scores, queries[own], tiles + (step / 4 * kKeyTile + (step % 4 + 2 * member) * kStep));
        }
        warpgroup_commit();
        go_on();
        await_sums();
        UNROLL for (auto& four : scores) {
            UNROLL for (float& score : four)
                pin(score);
        }
        Warps::template add_up<4 * kPages>([&](int i) { return &scores[i / 2][i % 2 * 2]; });

        uint32_t powers[2][2 * kPages];
        float fades[2];
        weigh(scores, first, pair_at, last, window, powers, fades);
        if (any_fades(fades)) {
            UNROLL for (auto& piece : sums)
                fade(piece, fades);
        }

        UNROLL for (auto& row : powers) {
            UNROLL for (uint32_t& two : row)
                pin(two);
        }
        pin_sums();
        warpgroup_begin();
        UNROLL for (int page = 0; page < kPages; ++page) {
            UNROLL for (int piece = 0; piece < kPieces; ++piece) {
                const Fragment shares = {{{powers[0][2 * page]},
                                          {powers[1][2 * page]},
                                          {powers[0][2 * page + 1]},
                                          {powers[1][2 * page + 1]}}};
                if constexpr (Size == kLatent) {
                    const int tile = member * kPieces + piece;
                    warpgroup_mma<kTurned>(sums[piece], shares, tiles + (tile * kKeyTile + 8 * kPagePositions * page));
                } else {
                    const int step = piece * kPages + page, tile = member * kPieces * kPages / 4 + step / 4;
                    warpgroup_mma(sums[piece], shares,
                                  tiles + (Size / 64 * kKeyTile + tile * kValueTile + step % 4 * kStep));
                }
            }
        }
        warpgroup_commit();
    }

    INLINE void pin_sums() {
        UNROLL for (auto& piece : sums) {
            UNROLL for (auto& four : piece) {
                UNROLL for (float& sum : four)
                    pin(sum);
            }
        }
    }

    INLINE void await_sums() {
        warpgroup_wait<0>();
        pin_sums();
    }

    INLINE void finish() {
        await_sums();
        Softmax::finish();
    }

    template <class Put>
    INLINE void for_each_sum(int i, Put put) const {
        UNROLL for (int piece = 0; piece < kPieces; ++piece) {
            UNROLL for (int n = 0; n < 8; ++n) {
                const int index = Size == kLatent ? pair_at(n) : 8 * n + 2 * lane_in_quad();
                put(64 * (member * kPieces + piece) + index, sums[piece][n][2 * i], sums[piece][n][2 * i + 1]);
            }
        }
    }
};

#endif
