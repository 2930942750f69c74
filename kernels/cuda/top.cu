// The best few logits of each stretch of a row, best first. The host repeats it on the result until one stretch is
// left. Grid: stretches × rows.
#include "primitives/overlap.cuh"
#include "routing.cuh"

struct Top : Shape {
    static constexpr int kThreads = 512, kPerThread = 8, kRows = kThreads * kPerThread;
    using Workers = Team<kThreads>;

    struct Candidates {
        float* logits;
        int* tokens;  // If absent, each logit's place in its row.
        uint32_t stride, padding;
    };

    struct Arguments {
        Candidates from, to;
        uint32_t length;  // Of a row.
        uint32_t count;   // At most one for each thread. The last stretch may have fewer.
    };

    struct Shared {
        uint64_t contenders[kRows];
        uint32_t contender_count;
    };

    // `count` threads have a key at least this high, so nothing lower can be among the best. Its low bits hardly
    // matter.
    static INLINE uint32_t floor_of(uint32_t best, uint32_t count) {
        uint32_t floor = 0;
        NO_UNROLL for (uint32_t bit = 1u << 31; bit >= 1u << 15; bit /= 2)
            if (Workers::count(best >= (floor | bit)) >= count) floor |= bit;
        return floor;
    }

    template <class Site = OwnLaunch>
    static INLINE void run(const Arguments& a, const Site& site = {}) {
        Shared& shared = site.template shared<Shared>();
        if (threadIdx.x == 0) shared.contender_count = 0;
        site.take_turn();
        const uint64_t row = uint64_t{site.block.y} * a.from.stride;
        // Skewed, or in a later round a thread could hold the same rank of every list, and the floor would be low.
        const auto place = [&](int own) {
            return site.block.x * kRows + own * kThreads + (threadIdx.x + 32 * own) % kThreads;
        };

        uint32_t keys[kPerThread], best = 0;
        UNROLL for (int own = 0; own < kPerThread; ++own) {
            keys[own] = place(own) < a.length ? ordered(a.from.logits[row + place(own)]) : 0;
            best = max(best, keys[own]);
        }
        const uint32_t floor = max(floor_of(best, a.count), 1);
        // Among equal logits the earlier wins, which has the lower token.
        UNROLL for (int own = 0; own < kPerThread; ++own) {
            if (keys[own] >= floor)
                shared.contenders[atomicAdd(&shared.contender_count, 1)] = uint64_t{keys[own]} << 32 | ~place(own);
        }
        Workers::sync();

        const uint32_t count = shared.contender_count, first = site.block.y * a.to.stride + site.block.x * a.count;
        NO_UNROLL for (uint32_t i = threadIdx.x; i < count; i += kThreads) {
            const uint64_t key = shared.contenders[i];
            const uint32_t at = ~static_cast<uint32_t>(key);
            const float logit = a.from.logits[row + at];
            const int token = a.from.tokens ? a.from.tokens[row + at] : at;
            uint32_t rank = 0;
#pragma unroll 8
            for (uint32_t other = 0; other < count; ++other) rank += shared.contenders[other] > key;
            if (rank < a.count) a.to.logits[first + rank] = logit, a.to.tokens[first + rank] = token;
        }
    }
};

KERNEL(top, Top)
