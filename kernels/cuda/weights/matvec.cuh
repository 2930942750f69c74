// A matrix times one token, at the speed of memory, where that is slow enough for a launch of each product. Faster
// cards take chains (chain/). Grid: units.
#pragma once

#include "primitives/overlap.cuh"
#include "weights/phase.cuh"

template <class Format>
struct Matvec : Shape {
    // Registers are left for the next kernel, so that it can start early.
    static constexpr int kThreads = 512, kBlocksPerSm = HAS_TENSOR_CORES ? 2 : 1, kWorkers = kThreads / 32;
    static constexpr int kSharedBytes = SHARED_LIMIT - (8 << 10) - larger(2 << 10, Format::kTableBytes);
    using Workers = Team<kThreads>;
    using Arguments = Phase;

    static INLINE void run(const Phase& phase) {
        __shared__ Choice choice;
        const Turn turn = {!phase.waits};
        const Unit unit(phase, choice, blockIdx.x);
        const auto locate = [&](uint32_t item) {
            return unit.locate(unit.per_part.quotient(item), unit.per_part.remainder(item));
        };
        const auto ask_for = [&](uint32_t item) {
            if (item < unit.items()) prefetch(locate(item), Item<Format>::kBytes);
        };

        load_tables<Format, kThreads>();
        if (phase.chooses) {
            turn.begin();
            if (warp_index() == 0) choice.choose(phase.routing), choice.weigh(phase.routing);
            Workers::sync();
        }
        ask_for(warp_index());
        Workspace<Workers> space(dynamic_shared<void>(), unit);
        turn.begin();
        space.take_input();
        NO_UNROLL for (uint32_t item = warp_index(); item < unit.items(); item += kWorkers) {
            ask_for(item + kWorkers);
            space.template multiply<Format>(item / kWorkers, locate(item));
        }
        release_successor();
        Workers::sync();
        space.give_output();
        turn.end();
    }
};
