// Attention for one new token of each of some sequences. Grid: splits × key heads' runs of queries × tokens.
//
// A block's crews share out its pages, and merge their results. A long sequence is split over several blocks, which
// wait for each other and then merge a share each, so they must all fit the card at once. How many take part is decided
// here, so that a graph serves every position.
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
    // Merging blocks takes about as long as two pages do. Each crew asks this many pages ahead.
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

        INLINE void merge(float4 other_sums, float other_highest, float other_total) {
            const float top = fmaxf(highest, other_highest);
            const float keep = power_of_two(highest - top), scale = power_of_two(other_highest - top);
            *this = {blend(sums, keep, other_sums, scale), top, total * keep + other_total * scale};
        }

        INLINE void merge(const Partial& partial, int four) {
            merge(partial.sums[four], partial.highest, partial.total);
        }

        INLINE void merge_lane(int gap) {
            const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, gap); };
            merge({other(sums.x), other(sums.y), other(sums.z), other(sums.w)}, other(highest), other(total));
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

    static INLINE void run(const Arguments& a) {
        __shared__ uint32_t queries[kRows][Size / 2 + 4];
        __shared__ Partial by_crew[kCrews][kRows];
        const Layer& layer = a.layer;
        const int token = a.first_token + blockIdx.z, crew = Warps::index();
        const bool leads_crew = Warps::member() == 0;
        const int group = layer.heads / layer.kv_heads, runs = divide_up(group, kRows), kv_head = blockIdx.y / runs;
        const int first_head = kv_head * group + blockIdx.y % runs * kRows;
        const int head_count = min(kRows, (kv_head + 1) * group - first_head);

        const Place place = layer.places[token];
        const int skipped = layer.first_seen_by(place.position) / kPagePositions,
                  newest = place.position / kPagePositions;
        const int page_count = newest + 1 - skipped;
        const int splits = page_count <= kUnsplitPages ? 1 : min(gridDim.x, divide_up(page_count, kCrews));
        if (blockIdx.x >= splits) return;
        const int first = skipped + page_count * blockIdx.x / splits,
                  end = skipped + page_count * (blockIdx.x + 1) / splits;
        const Ring<Size> pages = layer.pages_from<Size>(first, place.sequence, kv_head);
        // Only the first page: the loop's own loads already keep memory busy.
        if (first + crew < end && leads_crew) prefetch(pages + (first + crew), sizeof(Page<Size>));
        take_turn();

        const int jobs = head_count + (a.appends && end > newest ? 2 : 0);
        NO_UNROLL for (int job = warp_index(); job < jobs; job += kThreads / 32) {
            if (job < head_count) layer.prepare_query<Size>(token, place.position, first_head + job, queries[job]);
            else if (job == head_count) layer.append_key<Size>(token, place.position, kv_head, pages + newest);
            else layer.append_value<Size>(token, place.position, kv_head, pages + newest);
        }
        __syncthreads();

        Running running;
        const int query = Running::query_of(0);
        running.start(0, queries[min(query, head_count - 1)]);
        NO_UNROLL for (int page = first + crew; page < end; page += kCrews) {
            running.template add<1>(pages + page, page * kPagePositions, {place.position}, layer.window);
        }
        running.finish();
        Partial& own = by_crew[crew][query];
        if (Running::leads_query() && leads_crew) own.highest = running.highest[0], own.total = running.total[0];
        running.for_each_sum(0, [&](int index, float x, float y) {
            if (Size == kValues || index < kValues) reinterpret_cast<float2*>(own.sums)[index / 2] = {x, y};
        });
        __syncthreads();

        const int slot = blockIdx.z * gridDim.y + blockIdx.y;
        Partial* const by_split = a.partials + slot * gridDim.x * kRows;
        NO_UNROLL for (uint32_t i = threadIdx.x; i < head_count * kFours; i += kThreads) {
            const int head = i / kFours, four = i % kFours;
            Four merged;
            UNROLL for (const auto& partials : by_crew)
                merged.merge(partials[head], four);
            if (splits == 1) {
                merged.put(layer, token, first_head + head, four);
            } else {
                Partial& out = by_split[blockIdx.x * kRows + head];
                out.sums[four] = merged.sums;
                if (four == 0) out.highest = merged.highest, out.total = merged.total;
            }
        }
        if (splits == 1) return;

        __syncthreads();
        const GridBarrier barrier = {a.arrivals + slot};
        barrier.wait<Team<kThreads>>(barrier.arrive(splits));
        merge_splits(layer, by_split, splits, token, first_head, head_count * kFours);
    }

    // This block's share of `count` fours. Several lanes take each, so that all their loads are in flight together.
    static INLINE void merge_splits(const Layer& layer, const Partial* by_split, int splits, int token, int first_head,
                                    int count) {
        constexpr int kAtOnce = 4;
        const int wanted = min(min(2 * splits - 1, 32), max(1, kThreads / divide_up(count, splits)));
        const int shift = 31 - __clz(wanted), lanes = 1 << shift, lane = threadIdx.x & lanes - 1;
        const uint32_t end = count * (blockIdx.x + 1) / splits;
        NO_UNROLL for (uint32_t first = count * blockIdx.x / splits; first < end; first += kThreads >> shift) {
            const uint32_t own = first + (threadIdx.x >> shift), head = own / kFours, four = own % kFours;
            Four merged;
            NO_UNROLL for (int start = lane; own < end && start < splits; start += kAtOnce * lanes) {
                Four loaded[kAtOnce];
                UNROLL for (int i = 0; i < kAtOnce; ++i) {
                    const Partial& partial = by_split[(start + i * lanes) * kRows + head];
                    if (start + i * lanes < splits) loaded[i] = {partial.sums[four], partial.highest, partial.total};
                }
                UNROLL for (const Four& other : loaded)
                    merged.merge(other.sums, other.highest, other.total);
            }
            NO_UNROLL for (int gap = 1; gap < lanes; gap *= 2)
                merged.merge_lane(gap);
            if (own < end && lane == 0) merged.put(layer, token, first_head + head, four);
        }
    }
};

KERNEL(attend_step_64, AttendStep<64>)
KERNEL(attend_step_128, AttendStep<128>)
KERNEL(attend_step_256, AttendStep<256>)
KERNEL(attend_step_512, AttendStep<512>)
KERNEL(attend_step_576, AttendStep<kLatent>)
