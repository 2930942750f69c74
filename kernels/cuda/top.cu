// The best few logits of each stretch of the vocabulary, written straight to the host, which merges them.
// Grid: stretches × rows.
#include "primitives/overlap.cuh"
#include "routing.cuh"

struct Top : Shape {
    static constexpr int kPerThread = 8, kRows = kThreads * kPerThread;

    struct Candidate {
        int token;
        float logit;
    };

    struct Arguments {
        const float* logits;
        Candidate* candidates;  // `count` for each block. Those past the vocabulary's end are left out.
        int vocabulary, stride;
        int count;  // At most one for each thread.
        int padding;
    };

    // How many of `keys` are higher.
    static INLINE int rank(uint64_t key, const uint64_t* keys, int count) {
        int higher = 0;
#pragma unroll 8
        for (int i = 0; i < count; ++i) higher += keys[i] > key;
        return higher;
    }

    static INLINE void run(const Arguments& a) {
        __shared__ uint64_t bests[kThreads], contenders[kRows], floor;
        __shared__ int contender_count;
        take_turn();
        const float* const logits = a.logits + static_cast<int64_t>(blockIdx.y) * a.stride;

        // Keys differ even where logits are equal: the lower token wins.
        uint64_t keys[kPerThread], best = 0;
        UNROLL for (int i = 0; i < kPerThread; ++i) {
            const int token = blockIdx.x * kRows + i * kThreads + threadIdx.x;
            keys[i] = uint64_t{token < a.vocabulary ? ordered(logits[token]) : 0} << 32 | static_cast<uint32_t>(~token);
            best = max(best, keys[i]);
        }
        bests[threadIdx.x] = best;
        if (threadIdx.x == 0) contender_count = 0;
        __syncthreads();

        // `count` threads have a key at least this high, so nothing lower can be among the best.
        if (rank(best, bests, kThreads) == a.count - 1) floor = best;
        __syncthreads();
        UNROLL for (uint64_t key : keys)
            if (key >= floor) contenders[atomicAdd(&contender_count, 1)] = key;
        __syncthreads();

        Candidate* const out = a.candidates + (blockIdx.y * gridDim.x + blockIdx.x) * a.count;
        NO_UNROLL for (int i = threadIdx.x; i < contender_count; i += kThreads) {
            const int token = ~static_cast<int>(contenders[i]),
                      place = rank(contenders[i], contenders, contender_count);
            if (place < a.count && token < a.vocabulary) out[place] = {token, logits[token]};
        }
    }
};

KERNEL(top, Top)
