// Attention for one new token of each of some sequences. Grid: splits × key heads' runs of queries × tokens.
//
// A block's crews share out its pages, and merge their results. A long sequence is split over several blocks, which
// wait for each other and then merge a share each, so they must all fit the card at once. How many take part is decided
// here, so that a graph serves every position.
#pragma once

#include "attention/layer.cuh"
#include "attention/running.cuh"
#include "primitives/grid.cuh"
#include "primitives/overlap.cuh"

template <int Size>
struct AttendStep : Shape {
    using Warps = Crew<Size <= 128 ? 1 : Size == 256 ? 2 : 4>;
    using Running = RunningAttention<Size, 1, Warps>;
    static constexpr int kBlocksPerSm = 2, kCrews = Warps::kCrews, kRows = Running::kQueries;
    static constexpr int kValues = Size == kLatent ? kLatentValues : Size, kFours = kValues / 4;
    // Merging blocks takes about as long as two pages do.
    static constexpr int kUnsplitPages = 2 * kCrews;

    // What some of the keys give for one query.
    struct Partial {
        float4 sums[kFours];
        float highest, total, padding[2];
    };

    // Four values of that.
    struct Four {
        float4 sums = {};
        float highest = kNoScore, total = 0.0f;

        // Takes in others, all at once so that no power waits for another.
        template <int Count>
        INLINE void merge(const Four (&others)[Count]) {
            float top = highest;
            UNROLL for (const Four& other : others)
                top = fmaxf(top, other.highest);
            raise(top);
            UNROLL for (const Four& other : others) {
                const float scale = power_of_two(other.highest - top);
                sums = blend(sums, 1.0f, other.sums, scale), total += other.total * scale;
            }
        }

        INLINE void raise(float top) {
            const float keep = power_of_two(highest - top);
            *this = {sums * keep, top, total * keep};
        }

        // Over each aligned run of `lanes` lanes.
        INLINE void merge_lanes(uint32_t lanes) {
            float top = highest;
            NO_UNROLL for (uint32_t gap = 1; gap < lanes; gap *= 2)
                top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, gap));
            raise(top);
            NO_UNROLL for (uint32_t gap = 1; gap < lanes; gap *= 2) {
                const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, gap); };
                sums = blend(sums, 1.0f, {other(sums.x), other(sums.y), other(sums.z), other(sums.w)}, 1.0f);
                total += other(total);
            }
        }

        INLINE void put(const Layer& layer, int token, int head, int four) const {
            const Result result = layer.result_of(token, head, highest, total);
            result.put(4 * four, sums.x, sums.y), result.put(4 * four + 2, sums.z, sums.w);
        }
    };

    struct Arguments {
        Layer layer;
        Partial* partials;
        uint32_t* arrivals;
        int first_token;
        int appends;  // Whether the token is yet to be cached, which needs one run of queries for each key head.
    };

    struct Shared {
        Partial by_crew[kCrews][kRows];
        uint32_t queries[kRows][Size / 2 + 4];
    };

    // What one block does. It is idle unless `split < splits`.
    struct Job {
        uint32_t token, kv_head, first_head, head_count, split, splits;
        Place place;
        uint32_t first, end, newest;  // Pages.

        INLINE Job(const Arguments& a, const Place* places, uint3 block, uint32_t most_splits)
            : token(a.first_token + block.z), split(block.x), place(places[token]) {
            const uint32_t group = static_cast<uint32_t>(a.layer.heads) / a.layer.kv_heads,
                           runs = divide_up(group, kRows);
            kv_head = block.y / runs;
            first_head = kv_head * group + block.y % runs * kRows;
            head_count = min(kRows, (kv_head + 1) * group - first_head);

            const uint32_t skipped = static_cast<uint32_t>(a.layer.first_seen_by(place.position)) / kPagePositions;
            newest = static_cast<uint32_t>(place.position) / kPagePositions;
            const uint32_t count = newest + 1 - skipped;
            splits = count <= kUnsplitPages ? 1 : min(most_splits, divide_up(count, kCrews));
            first = skipped + count * split / splits, end = skipped + count * (split + 1) / splits;
        }

        INLINE bool has_newest() const { return end > newest; }
        INLINE CacheRing<Size> pages(const Layer& layer) const {
            return layer.pages_from<Size>(first, place.sequence, kv_head);
        }
    };

    // Supplies a job's pages straight from the cache.
    struct FromCache {
        using Workers = Team<kThreads>;
        static constexpr bool kIsSlow = true;
        const Job& job;
        const CacheRing<Size> pages;

        // Only the first page is asked for: the loop's own loads already keep memory busy.
        INLINE FromCache(const Layer& layer, const Job& of) : job(of), pages(of.pages(layer)) {
            const uint32_t page = job.first + Warps::index();
            if (page < job.end && Warps::member() == 0) prefetch(pages + page, sizeof(Page<Size>));
        }

        INLINE void await_newest() const {}
        INLINE Page<Size>* newest() const { return pages + job.newest; }
        INLINE void release_newest() const {}

        // Calls `use(address, index)` for the pages of this warp's crew.
        template <class Use>
        INLINE void for_each(Use use) const {
            NO_UNROLL for (uint32_t page = job.first + Warps::index(); page < job.end; page += kCrews)
                use(pages + page, page);
        }
    };

    static INLINE void run(const Arguments& a) {
        const OwnLaunch site;
        const Job job(a, a.layer.places, site.block, site.grid.x);
        if (job.split < job.splits) attend(a, job, FromCache(a.layer, job), site);
    }

    template <class Supply, class Site>
    static INLINE void attend(const Arguments& a, const Job& job, const Supply& supply, const Site& site) {
        using Workers = typename Supply::Workers;  // Those past the crews help with all but the pages.
        Shared& shared = site.template shared<Shared>();
        const Layer& layer = a.layer;
        const uint32_t token = job.token, first_head = job.first_head, head_count = job.head_count;
        const int position = job.place.position;
        site.take_turn();
        supply.await_newest();

        const uint32_t heads = head_count + (a.appends && job.has_newest() ? 2 : 0);
        NO_UNROLL for (uint32_t head = warp_index(); head < heads; head += Workers::kThreads / 32) {
            if (head < head_count) layer.prepare_query<Size>(token, position, first_head + head, shared.queries[head]);
            else if (head == head_count) layer.append_key<Size>(token, position, job.kv_head, supply.newest());
            else layer.append_value<Size>(token, position, job.kv_head, supply.newest());
        }
        Workers::sync();

        Running running;
        const uint32_t query = Running::query_of(0);
        running.start(0, shared.queries[min(query, head_count - 1)]);
        const bool is_in_crew = warp_index() < kThreads / 32;
        if (is_in_crew) {
            supply.for_each([&](const Page<Size>* page, uint32_t index) {
                running.template add<1, Supply::kIsSlow>(page, index * kPagePositions, {position}, layer.window);
            });
            running.finish();
        }
        supply.release_newest();
        if (is_in_crew) {
            Partial& own = shared.by_crew[Warps::index()][query];
            if (Warps::member() == 0 && Running::leads_query())
                own.highest = running.highest[0], own.total = running.total[0];
            running.for_each_sum(0, [&](int index, float x, float y) {
                if (Size == kValues || index < kValues) reinterpret_cast<float2*>(own.sums)[index / 2] = {x, y};
            });
        }
        Warps::template rejoin<Workers>();

        const uint32_t slot = site.block.z * site.grid.y + site.block.y;
        Partial* const by_split = a.partials + slot * site.grid.x * kRows;
        NO_UNROLL for (uint32_t i = threadIdx.x; i < head_count * kFours; i += Workers::kThreads) {
            const uint32_t head = i / kFours, four = i % kFours;
            Four merged, crews[kCrews];
            UNROLL for (int crew = 0; crew < kCrews; ++crew) {
                const Partial& partial = shared.by_crew[crew][head];
                crews[crew] = {partial.sums[four], partial.highest, partial.total};
            }
            merged.merge(crews);
            if (job.splits == 1) {
                merged.put(layer, token, first_head + head, four);
            } else {
                Partial& out = by_split[job.split * kRows + head];
                out.sums[four] = merged.sums;
                if (four == 0) out.highest = merged.highest, out.total = merged.total;
            }
        }
        if (job.splits == 1) return;

        Workers::sync();
        merge_splits<Workers>(layer, job, by_split, {a.arrivals + slot});
    }

    // This block's share of the fours. Several lanes take each, so that all their loads are in flight together.
    template <class Workers>
    static INLINE void merge_splits(const Layer& layer, const Job& job, const Partial* by_split, GridBarrier barrier) {
        constexpr int kAtOnce = 4;
        const uint32_t ticket = threadIdx.x == 0 ? barrier.arrive(job.split, job.splits) : 0;
        const uint32_t splits = job.splits, count = job.head_count * kFours;
        const uint32_t wanted = min(min(2 * splits - 1, 32), max(1, Workers::kThreads / divide_up(count, splits)));
        const uint32_t shift = 31 - __clz(wanted), lanes = 1 << shift, lane = threadIdx.x & lanes - 1;
        const uint32_t begin = count * job.split / splits, end = count * (job.split + 1) / splits;
        if (threadIdx.x == 0) barrier.wait(ticket);
        Workers::sync();
        NO_UNROLL for (uint32_t first = begin; first < end; first += Workers::kThreads >> shift) {
            const uint32_t own = first + (threadIdx.x >> shift), head = own / kFours, four = own % kFours;
            Four merged;
            NO_UNROLL for (uint32_t start = lane; own < end && start < splits; start += kAtOnce * lanes) {
                Four loaded[kAtOnce];
                UNROLL for (int i = 0; i < kAtOnce; ++i) {
                    const Partial& partial = by_split[(start + i * lanes) * kRows + head];
                    if (start + i * lanes < splits) loaded[i] = {partial.sums[four], partial.highest, partial.total};
                }
                merged.merge(loaded);
            }
            merged.merge_lanes(lanes);
            if (own < end && lane == 0) merged.put(layer, job.token, job.first_head + head, four);
        }
    }
};
