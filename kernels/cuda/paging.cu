// Keeps the experts that are in demand in a layer's slots on the card, while all of them lie in host memory.
//
// The products see a stack of as many matrices as there are slots. Picks of more experts than that are served in
// rounds.
#include "primitives/overlap.cuh"
#include "routing.cuh"

// The experts that a round has to bring.
struct Moves {
    uint32_t count;
    uint32_t experts[kMaxExperts], slots[kMaxExperts];
};

// Finds slots for a round's experts, and restates the routing in slots. Which expert gets which slot is left to chance,
// and changes no result. Grid: one. A thread stands for an expert and for a slot.
struct SeatExperts : Shape {
    static constexpr int kThreads = kMaxExperts;
    static constexpr float kCooling = 0.98f, kNeeded = 1e9f;

    // What a layer remembers. All zeros is an empty cache.
    struct Ledger {
        int tenants[kMaxExperts];  // Of each slot: its expert plus 1.
        float heat[kMaxExperts];   // Of each expert: how often it was picked, with older passes counting less.
        int waiting[kMaxExperts];  // Whether an expert is left for a later round.
    };

    struct Arguments {
        Ledger* ledger;
        Moves* moves;
        const int* picks;
        Routing routing;
        float *scores, *bias, *scales;  // For one token: the routing's, by slot.
        const int* block_experts;       // For more: each block's expert,
        int* block_slots;               // and its slot in this round, or else -1.
        int pick_count, blocks, slots, is_first;
    };

    static INLINE void run(const Arguments& a) {
        __shared__ int wanted[kMaxExperts], seats[kMaxExperts], vacant[kMaxExperts], vacancies, misses;
        __shared__ float warmth[kMaxExperts];
        const int own = threadIdx.x;
        Ledger& ledger = *a.ledger;
        take_turn();
        wanted[own] = a.is_first ? 0 : ledger.waiting[own], seats[own] = -1;
        if (own == 0) vacancies = misses = 0;
        __syncthreads();
        NO_UNROLL for (int i = own; a.is_first && i < a.pick_count; i += kThreads)
            atomicAdd(&wanted[a.picks[i]], 1);
        const int tenant = ledger.tenants[own] - 1;
        if (tenant >= 0) seats[tenant] = own;
        __syncthreads();
        warmth[own] = tenant < 0 ? -1.0f : wanted[tenant] ? kNeeded : ledger.heat[tenant];
        __syncthreads();

        // The coldest slots are vacated first.
        if (own < a.slots && warmth[own] < kNeeded) {
            int rank = 0;
            NO_UNROLL for (int other = 0; other < a.slots; ++other)
                rank += warmth[other] < warmth[own] || (warmth[other] == warmth[own] && other < own);
            vacant[rank] = own;
            atomicAdd(&vacancies, 1);
        }
        if (a.scores && own < a.slots) a.scores[own] = minus_infinity();
        if (a.bias && own < a.slots) a.bias[own] = minus_infinity();
        int seat = wanted[own] ? seats[own] : -1;
        const int miss = wanted[own] && seat < 0 ? atomicAdd(&misses, 1) : kMaxExperts;
        __syncthreads();
        if (miss < vacancies) {
            seat = vacant[miss];
            ledger.tenants[seat] = own + 1;
            a.moves->experts[miss] = own, a.moves->slots[miss] = seat;
        }
        if (own == 0) a.moves->count = min(misses, vacancies);
        if (a.is_first) ledger.heat[own] = kCooling * ledger.heat[own] + (wanted[own] > 0);
        ledger.waiting[own] = wanted[own] && seat < 0;
        seats[own] = seat;
        __syncthreads();

        if (a.scores && seat >= 0) a.scores[seat] = a.routing.scores[own];
        if (a.bias && seat >= 0) a.bias[seat] = a.routing.bias[own];
        if (a.scales && seat >= 0) a.scales[seat] = a.routing.scales[own];
        NO_UNROLL for (int i = own; i < a.blocks; i += kThreads)
            a.block_slots[i] = a.block_experts[i] < 0 ? -1 : seats[a.block_experts[i]];
    }
};

// Copies experts into their slots. Grid: any number × planes.
struct FetchExperts : Shape {
    static constexpr int kThreads = 256, kPlanes = 6;

    // The tiles, or the biases, of one stack of matrices.
    struct Plane {
        const uint4* experts;
        uint4* slots;
        uint64_t length;  // Of each matrix.
    };

    struct Arguments {
        const Moves* moves;
        Plane planes[kPlanes];
    };

    static INLINE void run(const Arguments& a) {
        const Plane& plane = a.planes[blockIdx.y];
        take_turn();
        NO_UNROLL for (uint32_t move = 0; move < a.moves->count; ++move) {
            const uint4* const from = plane.experts + a.moves->experts[move] * plane.length;
            uint4* const to = plane.slots + a.moves->slots[move] * plane.length;
            NO_UNROLL for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < plane.length;
                            i += gridDim.x * kThreads)
                to[i] = from[i];
        }
    }
};

KERNEL(seat_experts, SeatExperts)
KERNEL(fetch_experts, FetchExperts)
