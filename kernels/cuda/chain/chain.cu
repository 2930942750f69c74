// Many steps of decoding in one launch, with a block for each SM.
//
// The blocks wait for each other between steps, while a ring (ring.cuh) keeps the next weights coming. That takes
// large shared memory; other cards launch each step by itself.
#include "kernel.cuh"

#if HAS_CHAINS

#include "chain/attention.cuh"
#include "chain/few.cuh"
#include "chain/one.cuh"

#pragma push_macro("KERNEL")
#undef KERNEL
#define KERNEL(...)
#include "delta_net/delta_net.cu"
#include "gates.cu"
#include "stream.cu"
#include "top.cu"
#pragma pop_macro("KERNEL")

// A step that has a kernel's name does that kernel's work.
#define STEPS(X)                               \
    X(times_one, TimesOne)                     \
    X(times_few, TimesFew)                     \
    X(attend_step_64, StreamedAttention<64>)   \
    X(attend_step_128, StreamedAttention<128>) \
    X(delta_step, Small<DeltaStep>)            \
    X(normalize, Small<Normalize>)             \
    X(settle, Small<Settle>)                   \
    X(top, Small<Top>)                         \
    X(gate_apart, Small<GateApart>)            \
    X(gate_heads, Small<GateHeads>)            \
    X(gate_layer_input, Small<GateLayerInput>)

struct Chain : Shape {
    static constexpr int kThreads = Workers::kThreads + 128, kSharedBytes = SHARED_LIMIT - (13 << 10) - 512;
    static_assert(kSharedBytes / Ring::kSlotBytes <= Ring::kMaxSlots);
    // Drivers for CUDA 12.0 take 4 KiB of arguments, and later ones nearly 32.
    static constexpr int kWords = (__CUDACC_VER_MAJOR__ > 12 ? 32760 : 4096) / 8 - 4;

#define NUMBER(name, Kind) name,
    enum KindNumber { STEPS(NUMBER) };

    struct Arguments {
        GridBarrier barrier;
        const Place* places;
        uint32_t tokens, slots, used_words, padding;
        uint64_t words[kWords];  // Steps, end to end.
    };

    // Calls `use(Tag<Kind>(), its arguments)`.
    template <class Use>
    static INLINE void with_kind(const Step& step, Use use) {
#define CASE(name, Kind) \
    case name:           \
        return use(Tag<Kind>(), *reinterpret_cast<const Kind::Arguments*>(&step + 1));
        switch (step.kind) { STEPS(CASE) }
    }

    template <class Use>
    static INLINE void for_each_step(const Arguments& a, Use use) {
        NO_UNROLL for (uint32_t word = 0; word < a.used_words;) {
            const Step& step = *reinterpret_cast<const Step*>(&a.words[word]);
            use(step);
            word += step.words;
        }
    }

    static INLINE void work(const Arguments& a, Link& link, Place* places, Signal& finished) {
        take_turn();
        if (threadIdx.x < a.tokens) places[threadIdx.x] = a.places[threadIdx.x];
        Workers::sync();
        if (threadIdx.x == 0) link.placed.arrive(1);
        for_each_step(a, [&](const Step& step) INLINE_LAMBDA {
            if (step.waits) link.take_turn();  // Even where the last step had no job.
            Workers::sync();
            if (step.waits && threadIdx.x == 0) finished.arrive(1);
            link.meetings += step.waits;
            with_kind(step,
                      [&](auto kind, const auto& its) INLINE_LAMBDA { decltype(kind)::Type::work(step, its, link); });
        });
    }

    // One thread deals with the other blocks, while the workers get their next step ready.
    static INLINE void keep_gate(const Arguments& a, Link& link, const Signal& finished) {
        for_each_step(a, [&](const Step& step) {
            if (!step.waits) return;
            finished.wait(link.meetings++ % 2);
            a.barrier.wait(a.barrier.arrive(blockIdx.x, gridDim.x));
            link.met.arrive(1);
        });
    }

    static INLINE void stream(const Arguments& a, Link& link) {
        for_each_step(a, [&](const Step& step) INLINE_LAMBDA {
            with_kind(step,
                      [&](auto kind, const auto& its) INLINE_LAMBDA { decltype(kind)::Type::send(step, its, link); });
        });
    }

    static INLINE void run(const Arguments& a) {
        __shared__ Choice choice;
        __shared__ Place places[TimesFew::kTokens];
        __shared__ Signal told, placed, finished, met;
        __shared__ Ring::Signals signals;
        uint8_t* const shared = dynamic_shared<uint8_t>();
        Link link = {{signals, shared, SmallDivisor(a.slots)},
                     {choice, told},
                     shared + a.slots * Ring::kSlotBytes,
                     places,
                     placed,
                     met};
        // A warp sets up signals one after another, even from many lanes, so all share the work.
        if (threadIdx.x % 32 == 0) signals.set_up(threadIdx.x / 32, kThreads / 32);
        if (threadIdx.x == kThreads - 1) told.expect(1), placed.expect(1), finished.expect(1), met.expect(1);
        Signal::publish();
        __syncthreads();

        const int role = warp_index() - Ring::kWorkers;
        if (role < 0) {
            keep_registers<112, true>();
            work(a, link, places, finished);
        } else {
            keep_registers<32, false>();
            link.ring.is_scout = role == 2;
            if (lane_index() > 0) return;
            if (role == 0) keep_gate(a, link, finished);
            else if (role < 3) stream(a, link);
        }
    }
};

KERNEL(chain, Chain)
CONSTANT(chain_words, Chain::kWords)
CONSTANT(chain_slot_bytes, Ring::kSlotBytes)
CONSTANT(chain_least_work_bytes, kLeastWorkBytes)
CONSTANT(chain_tokens, TimesFew::kTokens)
CONSTANT(chain_round_items, TimesFew::kRoundItems)
#define EXPORT(name, Kind) CONSTANT(step_##name, Chain::name)
STEPS(EXPORT)

#endif
