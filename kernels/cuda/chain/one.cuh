// A step that multiplies a matrix by one token. Its jobs are the units of a Phase.
#pragma once

#include "chain/formats.cuh"
#include "chain/site.cuh"
#include "weights/phase.cuh"

struct TimesOne {
    using Arguments = Phase;

    // Whether the streaming thread has yet to learn which experts this block's units belong to.
    static INLINE bool must_tell(const Step& step, const Phase& phase, Chooser& chooser) {
        chooser.is_news |= phase.chooses;
        const bool tells = chooser.is_news && phase.routing.scores && step.first_job() < step.jobs;
        chooser.is_news &= !tells;
        return tells;
    }

    static INLINE void send(const Step& step, const Phase& phase, Link& link) {
        if (phase.norm.weight && blockIdx.x == 0) prefetch(phase.norm.weight, phase.columns * sizeof(float));
        if (must_tell(step, phase, link.chooser) && !link.ring.is_scout)
            link.chooser.told.wait(link.chooser.tellings++ % 2);
        NO_UNROLL for (uint32_t job = step.first_job(); job < step.jobs; job += gridDim.x) {
            const Unit unit(phase, link.chooser.choice, job);
            if (phase.routing.scores && link.ring.is_scout) {
                link.ring.advance(divide_up(unit.items(), Ring::chunk_items(phase.item_bytes)));
                continue;
            }
            link.ring.send(phase.parts, unit.per_part.divisor, phase.item_bytes,
                           [&](uint32_t part) { return unit.locate(part, 0); });
        }
    }

    static INLINE void work(const Step& step, const Phase& phase, Link& link) {
        Choice& choice = link.chooser.choice;
        const bool tells = must_tell(step, phase, link.chooser);
        // The last worker has the least of the input to fetch. Weights take longer to come than it does to catch up.
        if (warp_index() == Ring::kWorkers - 1) {
            if (phase.chooses) link.take_turn(), choice.choose(phase.routing);
            if (tells && lane_index() == 0) link.chooser.told.arrive(1);
            if (phase.chooses) choice.weigh(phase.routing);
        }
        uint32_t job = step.first_job();
        if (job < step.jobs) load_tables_of<Workers::kThreads>(phase.format);
        NO_UNROLL for (; job < step.jobs; job += gridDim.x) {
            if (job >= gridDim.x) Workers::sync();
            const Unit unit(phase, choice, job);
            Workspace<Workers> space(link.shared, unit);
            const SmallDivisor per_chunk(Ring::chunk_items(phase.item_bytes));
            const Ring::Hand hand = link.ring.deal(unit.items(), phase.item_bytes, per_chunk);
            link.take_turn();
            space.take_input();
            with_format(phase.format, [&](auto format) {
                hand.play([&](uint32_t turn, const uint8_t* weights) {
                    space.multiply<typename decltype(format)::Type>(turn, weights);
                });
            });
            Workers::sync();
            space.give_output();
        }
    }
};
