// What a step of a chain knows of its surroundings.
//
// A kind of step has `Arguments`, a `send` for the streaming thread, and a `work` for the workers. Both get a `Link`.
#pragma once

#include "chain/ring.cuh"
#include "primitives/grid.cuh"
#include "primitives/overlap.cuh"
#include "routing.cuh"

using Workers = Team<32 * Ring::kWorkers>;

// The shared memory that any step may take without telling the host.
constexpr int kLeastWorkBytes = 37 << 10;

// The step's `Arguments` follow it.
struct Step {
    uint32_t kind, words;
    uint32_t waits;        // For all blocks, unless it touches nothing that the step before it writes.
    uint32_t first_block;  // Which takes the first job.
    uint3 grid;            // Of jobs.
    uint32_t jobs;

    INLINE uint32_t first_job() const { return blockIdx.x - first_block + (blockIdx.x < first_block ? gridDim.x : 0); }
    INLINE uint3 place_of(uint32_t job) const { return {job % grid.x, job / grid.x % grid.y, job / grid.x / grid.y}; }
};

// The latest choice of experts. The workers tell the streaming thread of each that the block has weights for.
struct Chooser {
    Choice& choice;
    Signal& told;
    uint32_t tellings = 0;
    bool is_news = false;
};

struct Link {
    Ring ring;
    Chooser chooser;
    void* const shared;
    // The tokens' places, and the signal that they are there.
    const Place* const places;
    Signal& placed;
    // Fires each time that all blocks have met.
    Signal& met;
    uint32_t meetings = 0;

    // Until then, a step may read what was written before the previous meeting, and writes only to shared memory.
    INLINE void take_turn() const { met.wait((meetings + 1) % 2); }
};

// The site (see primitives/overlap.cuh) of one job.
struct InChain {
    const uint3 block, grid;
    const Link& link;

    template <class Shared>
    INLINE Shared& shared() const {
        static_assert(sizeof(Shared) <= kLeastWorkBytes);
        return *static_cast<Shared*>(link.shared);
    }

    INLINE void take_turn() const { link.take_turn(); }
};

// A kernel that streams nothing, as a step.
template <class Work>
struct Small {
    using Arguments = typename Work::Arguments;

    static INLINE void send(const Step&, const Arguments&, Link&) {}

    static INLINE void work(const Step& step, const Arguments& a, Link& link) {
        static_assert(Work::kThreads == Workers::kThreads);
        NO_UNROLL for (uint32_t job = step.first_job(); job < step.jobs; job += gridDim.x) {
            if (job >= gridDim.x) Workers::sync();
            Work::run(a, InChain{step.place_of(job), step.grid, link});
        }
    }
};
