// Matrices times one token, at the speed of memory.
//
// Where shared memory is large, a launch is a chain of phases with one block for each SM. Its blocks wait for each
// other between phases, while a ring (ring.cuh) keeps the next weights coming. Elsewhere memory is slow enough for a
// launch for each phase, with a block for each unit.
#pragma once

#include "formats/f16.cuh"
#include "formats/q6_k.cuh"
#include "primitives/overlap.cuh"
#include "weights/dot.cuh"
#include "weights/phase.cuh"

#define HAS_CHAINS (HAS_OVERLAP && SHARED_LIMIT > 200 * 1024)

constexpr int kMaxPhases = 12;

template <class Format>
struct MatvecBase : Shape {
    static constexpr int kSharedBytes = SHARED_LIMIT - (8 << 10) - larger(2 << 10, Format::kTableBytes);
    static constexpr int kTokens = Item<Format>::kPerTile;  // For the host.

    // Leaves the sums of the item at `weights`.
    template <class Of, class Space>
    static INLINE void multiply(const Unit& unit, const Space& space, int item, const uint8_t* weights) {
        const int column =
            unit.per_part.quotient(item) * unit.phase.columns + unit.per_row.remainder(item) * Item<Of>::kColumns;
        const float2 rows = Item<Of>::dot(weights, space.input + column, space.input_sums + column / 16);
        if (lane_in_quad() == 0) space.sums[8 * item + quad_index()] = rows;
    }

    static INLINE void ask_for_norm(const Phase& phase) {
        if (phase.norm.weight && blockIdx.x == 0 && warp_index() == 0)
            prefetch(phase.norm.weight, phase.columns * sizeof(float));
    }
};

#if HAS_CHAINS

#include "primitives/grid.cuh"
#include "weights/ring.cuh"

template <class Format>
struct Matvec : MatvecBase<Format> {
    using Base = MatvecBase<Format>;
    using Workers = Team<32 * Ring::kWorkers>;
    static constexpr int kThreads = Workers::kThreads + 32, kBlocksPerSm = 2;
    static constexpr int kRows = Ring::kSlotBytes;  // For the host.

    struct Arguments {
        GridBarrier barrier;
        int phase_count;
        int last_to_wait;
        int slots, padding;
        Phase phases[kMaxPhases];
    };

    // Beside its own format, a chain takes the two that most files mix in: for some matrices, and for routers.
    template <class Use>
    static INLINE void with_format(const Phase& phase, Use use) {
        if (phase.format == 0) use(static_cast<Format*>(nullptr));
        else if (phase.format == 1) use(static_cast<Q6_K*>(nullptr));
        else use(static_cast<F16*>(nullptr));
    }

    static INLINE int first_unit(const Phase& phase) {
        return blockIdx.x - phase.first_block + (blockIdx.x < phase.first_block ? gridDim.x : 0);
    }

    static INLINE void run(const Arguments& a) {
        __shared__ Choice choice;
        __shared__ Signal chosen[kMaxPhases];
        __shared__ Ring::Signals signals;
        Ring ring(signals, dynamic_shared<uint8_t>(), a.slots);
        if (threadIdx.x % 32 == 0 && threadIdx.x / 32 < a.phase_count) chosen[threadIdx.x / 32].expect(1);
        Signal::publish();
        load_tables<Format>();
        __syncthreads();
        if (warp_index() < Ring::kWorkers) work(a, ring, choice, chosen);
        else if (lane_index() == 0) stream(a, ring, choice, chosen);
    }

    static INLINE void stream(const Arguments& a, Ring& ring, const Choice& choice, Signal* chosen) {
        NO_UNROLL for (int i = 0, chooser = 0; i < a.phase_count; ++i) {
            const Phase& phase = a.phases[i];
            if (phase.chooses) chooser = i;
            int item_bytes, per_chunk;
            with_format(phase, [&](auto* format) {
                constexpr int kBytes = decltype(item_of(format))::kBytes;
                item_bytes = kBytes, per_chunk = Ring::chunk_items(kBytes);
            });
            NO_UNROLL for (int index = first_unit(phase); index < phase.units; index += gridDim.x) {
                const Unit unit(phase, choice, index);
                if (phase.routing.scores) chosen[chooser].wait(0);
                ring.send(phase.parts, unit.per_part.divisor, item_bytes, per_chunk,
                          [&](int part) { return unit.locate(part, 0, item_bytes); });
            }
        }
    }

    static INLINE void work(const Arguments& a, Ring& ring, Choice& choice, Signal* chosen) {
        NO_UNROLL for (int i = 0; i < a.phase_count; ++i) {
            const Phase& phase = a.phases[i];
            const bool meets = phase.waits && i > 0;
            const uint32_t ticket = meets ? a.barrier.arrive() : 0;
            const Workspace<Workers> space(ring.slots + a.slots * Ring::kSlotBytes, phase);
            Base::ask_for_norm(a.phases[min(i + 1, a.phase_count - 1)]);
            int index = first_unit(phase);
            do {
                const Unit unit(phase, choice, index);
                if (index < gridDim.x) {
                    if (phase.waits) wait_for_predecessor();
                    if (meets) a.barrier.template wait<Workers>(ticket);
                    if (i == a.last_to_wait) release_successor();
                    // The last worker has the least of the input to fetch.
                    if (phase.chooses && warp_index() == Ring::kWorkers - 1) {
                        choice.choose(phase.routing);
                        if (lane_index() == 0) chosen[i].arrive(1);
                        choice.weigh(phase.routing);
                    }
                }
                if (index >= phase.units) {
                    Workers::sync();  // The scores have been read.
                    break;
                }
                space.take_input(unit);
                with_format(phase, [&](auto* format) {
                    using Of = typename decltype(item_of(format))::Of;
                    ring.receive<Item<Of>::kBytes>(unit.items(), [&](int item, const uint8_t* weights) {
                        Base::template multiply<Of>(unit, space, item, weights);
                    });
                });
                Workers::sync();
                space.give_output(unit);
                Workers::sync();
            } while ((index += gridDim.x) < phase.units);
        }
        wait_for_predecessor();
    }
};

#else

template <class Format>
struct Matvec : MatvecBase<Format> {
    using Base = MatvecBase<Format>;
    // Registers are left for the next kernel, so that it can start early.
    static constexpr int kThreads = 512, kBlocksPerSm = HAS_TENSOR_CORES ? 2 : 1, kWorkers = kThreads / 32;
    using Workers = Team<kThreads>;
    using Arguments = Phase;

    static INLINE void run(const Phase& phase) {
        __shared__ Choice choice;
        const Turn turn = {!phase.waits};
        const Unit unit(phase, choice, blockIdx.x);
        const Workspace<Workers> space(dynamic_shared<void>(), phase);
        const auto locate = [&](int item) {
            return unit.locate(unit.per_part.quotient(item), unit.per_part.remainder(item), Item<Format>::kBytes);
        };
        const auto ask_for = [&](int item) {
            if (item < unit.items()) prefetch(locate(item), Item<Format>::kBytes);
        };

        load_tables<Format>();
        if (phase.chooses) {
            turn.begin();
            if (warp_index() == 0) choice.choose(phase.routing), choice.weigh(phase.routing);
            Workers::sync();
        }
        ask_for(warp_index());
        Base::ask_for_norm(phase);
        turn.begin();
        space.take_input(unit);
        NO_UNROLL for (int item = warp_index(); item < unit.items(); item += kWorkers) {
            ask_for(item + kWorkers);
            Base::template multiply<Format>(unit, space, item, locate(item));
        }
        release_successor();
        Workers::sync();
        space.give_output(unit);
        turn.end();
    }
};

#endif
