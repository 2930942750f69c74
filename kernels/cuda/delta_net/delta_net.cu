// The kernels of a gated delta net: one for a step of decoding, and three for a span of many tokens.
#include "delta_net/net.cuh"

// One new token of each of some sequences. Grid: value heads × tokens.
struct DeltaStep : Shape {
    static constexpr int kThreads = kHeadSize / 2 * Columns::kLanes, kBlocksPerSm = HAS_OVERLAP ? 2 : 1;

    struct Arguments {
        Net net;
        int first_token, padding;
    };

    struct Shared {
        float4 mixed[4 * 32];  // The query, the key and the updates.
        float4 result[32];
    };

    template <class Site = OwnLaunch>
    static INLINE void run(const Arguments& a, const Site& site = {}) {
        auto& [mixed, result] = site.template shared<Shared>();
        const Net& net = a.net;
        const int head = site.block.x, token = a.first_token + site.block.y, pair = threadIdx.x / Columns::kLanes;
        const int warp = warp_index();
        const int slot = warp == 0 ? net.query_slot(head) : warp == 1 ? net.key_slot(head) : net.value_slot(head);
        const Place place = net.places[token];
        Columns columns(net, place, head, pair);
        if (warp < 3) {
            prefetch(net.taps + kHeadSize * slot, kHeadSize * sizeof(float4));
            NO_UNROLL for (int tap = 0; tap < kTaps; ++tap) {
                prefetch(net.remembered(place.sequence, tap, slot), kHeadSize * sizeof(float));
            }
            prefetch(warp == 0 ? net.norm.weight : net.decay_rates + head / 4 * 4,
                     warp == 0 ? kHeadSize * sizeof(float) : 16);
        }
        site.take_turn();

        if (warp < 3) {
            net.mix(token, place, 0, slot, mixed + 32 * warp);
            // The heads that share a key write the same values, to a tap that none of them reads.
            net.remember(token, place, slot);
        }
        Team<kThreads>::sync();
        const Update update = reinterpret_cast<const Update*>(mixed + 64)[pair];
        const float2 two = Columns::add_up(columns.advance(mixed, mixed + 32, update));
        if (Columns::lane() == 0) reinterpret_cast<float2*>(result)[pair] = two;
        columns.store();
        Team<kThreads>::sync();
        if (warp == 0) net.finish(token, head, result);
    }
};

// Many tokens of one sequence, and what its three kernels hand on.
struct Span {
    Net net;
    float4* mixed;    // By token and slot.
    float4* results;  // By token and value head.
    Place place;      // Of the first token.
    int first_token, tokens;

    INLINE Place place_of(int index) const { return {place.sequence, place.position + index}; }
    INLINE float4* result_of(int index, int head) const { return results + (index * net.value_heads + head) * 32; }

    // A value's slot takes twice the room.
    INLINE float4* mixed_of(int index, int slot) const {
        return mixed + (index * (net.slots() + net.value_heads) + slot + max(0, slot - 2 * net.key_heads)) * 32;
    }
};

// Grid: tokens × a warp for each slot.
struct DeltaMix : Shape {
    static constexpr int kRows = kThreads / 32;
    using Arguments = Span;

    static INLINE void run(const Span& a) {
        take_turn();
        const int index = blockIdx.x, slot = blockIdx.y * kRows + warp_index();
        if (slot < a.net.slots())
            a.net.mix(a.first_token + index, a.place_of(index), index, slot, a.mixed_of(index, slot));
    }
};

// Goes through the tokens in order, with the state in registers. Grid: runs of columns × value heads.
struct DeltaRecur : Shape {
    static constexpr int kThreads = 128, kBlocksPerSm = 2;
    static constexpr int kPairs = kThreads / Columns::kLanes, kRows = 2 * kPairs, kTokens = 16;
    using Arguments = Span;

    struct Stage {
        float4 queries[kTokens][32], keys[kTokens][32];
        Update updates[kTokens][kPairs];
    };
    static constexpr int kSharedBytes = 2 * sizeof(Stage), kChunks = sizeof(Stage) / 16 / kThreads;
    static constexpr int kVectorChunks = kTokens * 32 / kThreads;

    static INLINE void run(const Span& a) {
        take_turn();
        const int head = blockIdx.y, own_pair = threadIdx.x / Columns::kLanes, first_pair = blockIdx.x * kPairs;
        const int slots[3] = {a.net.query_slot(head), a.net.key_slot(head), a.net.value_slot(head)};
        Columns columns(a.net, a.place, head, first_pair + own_pair);
        Stage* const stages = dynamic_shared<Stage>();
        pipeline<kChunks, 1>(
            divide_up(a.tokens, kTokens),
            [&](int i, int chunk) {
                const int kind = chunk / kVectorChunks, per_token = kind < 2 ? 32 : kPairs;
                const uint32_t at = chunk % kVectorChunks * kThreads + threadIdx.x;
                const float4* const start = a.mixed_of(min(i * kTokens + at / per_token, a.tokens - 1), slots[kind]);
                return reinterpret_cast<const uint4*>(start) + (kind < 2 ? 0 : first_pair) + at % per_token;
            },
            [&](uint32_t i, int chunk) {
                return reinterpret_cast<uint4*>(stages + i % 2) + chunk * kThreads + threadIdx.x;
            },
            [](int) {},
            [&](int i, auto go_on) {
                __syncthreads();
                go_on();
                const Stage& stage = stages[i & 1];
                const int count = min(kTokens, a.tokens - i * kTokens);
                // Without branches, one token's result is computed while the next waits for its sums.
                NO_UNROLL for (int first = 0; first < count; first += Columns::kLanes) {
                    float2 terms[Columns::kLanes];
                    UNROLL for (int j = 0; j < Columns::kLanes; ++j) {
                        const Update idle = {{}, 1.0f, 0.0f}, update = stage.updates[first + j][own_pair];
                        terms[j] = columns.advance(stage.queries[first + j], stage.keys[first + j],
                                                   first + j < count ? update : idle);
                    }
                    const int own = first + Columns::lane();
                    const float2 two = Columns::add_up_each(terms);
                    if (own < count)
                        reinterpret_cast<float2*>(a.result_of(i * kTokens + own, head))[first_pair + own_pair] = two;
                }
            });
        columns.store();
    }
};

// Also keeps the last tokens' channels, now that no mixing needs the older ones. Grid: tokens × a warp for each
// value head.
struct DeltaFinish : Shape {
    static constexpr int kRows = kThreads / 32;
    using Arguments = Span;

    static INLINE void run(const Span& a) {
        take_turn();
        const int index = blockIdx.x, token = a.first_token + index, head = blockIdx.y * kRows + warp_index();
        if (head < a.net.value_heads) a.net.finish(token, head, a.result_of(index, head));
        if (index + kTaps <= a.tokens) return;
        NO_UNROLL for (int slot = head; slot < a.net.slots(); slot += gridDim.y * kRows) {
            a.net.remember(token, a.place_of(index), slot);
        }
    }
};

KERNEL(delta_step, DeltaStep)
KERNEL(delta_mix, DeltaMix)
KERNEL(delta_recur, DeltaRecur)
KERNEL(delta_finish, DeltaFinish)
