// Attention (attention/step.cuh) as a step, whose older pages come through the ring as weights do.
#pragma once

#include "attention/step.cuh"
#include "chain/site.cuh"

template <int Size>
struct StreamedAttention {
    using Work = AttendStep<Size>;
    using Arguments = typename Work::Arguments;
    using Job = typename Work::Job;
    using Warps = typename Work::Warps;
    static_assert(Warps::kWarps == 1, "a page is for one warp");
    static constexpr int kPageBytes = sizeof(Page<Size>), kPerChunk = Ring::chunk_items(kPageBytes);

    // The newest page may have changed during this launch, so it is not streamed.
    static INLINE uint32_t older_pages(const Job& job) { return min(job.end, job.newest) - job.first; }

    // The newest page waits in shared memory, where the crews' results later go. The token is added there.
    struct FromRing {
        using Workers = ::Workers;
        static constexpr bool kIsSlow = false;
        static_assert(kPageBytes <= sizeof(Work::Shared::by_crew));
        const Job& job;
        const Ring& ring;
        const bool appends;
        uint4 *const home, *const staged;

        INLINE FromRing(const Arguments& a, const Job& of, const Link& link)
            : job(of),
              ring(link.ring),
              appends(a.appends),
              home(reinterpret_cast<uint4*>(of.pages(a.layer) + of.newest)),
              staged(static_cast<uint4*>(link.shared)) {
            NO_UNROLL for (uint32_t i = threadIdx.x; job.has_newest() && i < kPageBytes / 16; i += Workers::kThreads)
                start_copy(staged + i, home + i);
        }

        INLINE void await_newest() const { finish_copies(), Workers::sync(); }
        INLINE Page<Size>* newest() const { return reinterpret_cast<Page<Size>*>(staged); }

        // The workers without a crew write it back meanwhile.
        INLINE void release_newest() const {
            if (appends && job.has_newest() && warp_index() >= Work::kThreads / 32) {
                UNROLL for (uint32_t i = 0; i < kPageBytes / 16; i += Work::kThreads)
                    home[i + threadIdx.x % Work::kThreads] = staged[i + threadIdx.x % Work::kThreads];
            }
            Workers::sync();
        }

        template <class Use>
        INLINE void for_each(Use use) const {
            if (job.has_newest() && Warps::index() == Work::kCrews - 1) use(newest(), job.newest);
            NO_UNROLL for (uint32_t item = Warps::index(); item < older_pages(job); item += Work::kCrews) {
                const Ring::Spot spot = ring.find(item / kPerChunk, item % kPerChunk * kPageBytes);
                Ring::take(spot, [&](auto* page) { use(reinterpret_cast<const Page<Size>*>(page), job.first + item); });
            }
        }
    };

    template <class Use>
    static INLINE void for_each_job(const Step& step, const Arguments& a, const Link& link, Use use) {
        NO_UNROLL for (uint32_t index = step.first_job(); index < step.jobs; index += gridDim.x) {
            const uint3 block = step.place_of(index);
            const Job job(a, link.places, block, step.grid.x);
            if (job.split < job.splits) use(job, block);
        }
    }

    static INLINE void send(const Step& step, const Arguments& a, Link& link) {
        link.placed.wait(0);
        for_each_job(step, a, link, [&](const Job& job, uint3) {
            const CacheRing<Size> pages = job.pages(a.layer);
            if (job.has_newest()) prefetch(pages + job.newest, kPageBytes);
            link.ring.send(older_pages(job), 1, kPageBytes, [&](uint32_t page) { return pages + (job.first + page); });
        });
    }

    static INLINE void work(const Step& step, const Arguments& a, Link& link) {
        bool is_first = true;
        for_each_job(step, a, link, [&](const Job& job, uint3 block) {
            if (!is_first) Workers::sync();
            is_first = false;
            Work::attend(a, job, FromRing(a, job, link), InChain{block, step.grid, link});
            link.ring.advance(divide_up(older_pages(job), kPerChunk));
        });
    }
};
