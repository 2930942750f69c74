// Routes many tokens to their experts. A pick is one of a token's experts, numbered `token × used + rank`.
#include "primitives/overlap.cuh"
#include "routing.cuh"

// Grid: tokens.
struct PickExperts : Shape {
    static constexpr int kThreads = 32;

    struct Arguments {
        Routing routing;
        int* picks;
        float* shares;
        int score_stride, padding;
    };

    static INLINE void run(const Arguments& a) {
        __shared__ Choice choice;
        take_turn();
        Routing routing = a.routing;
        routing.scores += blockIdx.x * a.score_stride;
        choice.choose(routing);
        choice.weigh(routing);
        NO_UNROLL for (int rank = threadIdx.x; rank < routing.used; rank += kThreads) {
            a.picks[blockIdx.x * routing.used + rank] = choice.experts[rank];
            a.shares[blockIdx.x * routing.used + rank] = choice.shares[rank];
        }
    }
};

// Sorts picks by expert into whole blocks for a matmul. Their order within an expert is left to chance, and changes
// no result. Grid: one.
struct GroupPicks : Shape {
    static constexpr int kThreads = 1024;
    static_assert(kThreads >= kMaxExperts, "a thread for each expert");

    struct Arguments {
        const int* picks;
        int *block_experts, *block_rows;
        int pick_count, experts, blocks, block_size;
    };

    static INLINE void run(const Arguments& a) {
        __shared__ int counts[kMaxExperts], blocks[kMaxExperts], cursors[kMaxExperts];
        const int expert = threadIdx.x;
        take_turn();
        if (expert < a.experts) counts[expert] = 0;
        NO_UNROLL for (int i = threadIdx.x; i < a.blocks; i += kThreads)
            a.block_experts[i] = -1;
        NO_UNROLL for (int i = threadIdx.x; i < a.blocks * a.block_size; i += kThreads)
            a.block_rows[i] = kAbsent;
        __syncthreads();
        for (int i = threadIdx.x; i < a.pick_count; i += kThreads) atomicAdd(&counts[a.picks[i]], 1);
        __syncthreads();
        if (expert < a.experts) blocks[expert] = divide_up(counts[expert], a.block_size);
        __syncthreads();
        if (expert < a.experts) {
            int first = 0;
            for (int earlier = 0; earlier < expert; ++earlier) first += blocks[earlier];
            NO_UNROLL for (int i = 0; i < blocks[expert]; ++i)
                a.block_experts[first + i] = expert;
            cursors[expert] = first * a.block_size;
        }
        __syncthreads();
        for (int i = threadIdx.x; i < a.pick_count; i += kThreads) a.block_rows[atomicAdd(&cursors[a.picks[i]], 1)] = i;
    }
};

KERNEL(pick_experts, PickExperts)
KERNEL(group_picks, GroupPicks)
