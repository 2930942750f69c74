// Attention for one new token of each of some sequences. Grid: splits × key heads' runs of queries × tokens.
//
// A block's crews share out its pages, and merge their results. A long sequence is split over several blocks, and the
// last of those to finish merges theirs. How many take part is decided here, so that a graph serves every position.
#include "attention/layer.cuh"
#include "attention/running.cuh"
#include "primitives/overlap.cuh"

template <int Size>
struct AttendStep : Shape {
    using Warps = Crew<Size < 512 ? 1 : 4>;
    using Running = RunningAttention<Size, 1, Warps>;
    static constexpr int kThreads = Size == 256 ? 128 : 256, kBlocksPerSm = 2, kWarps = kThreads / 32;
    static constexpr int kCrews = kWarps / Warps::kWarps, kRows = Running::kQueries;
    static constexpr int kValues = Size == kLatent ? kLatentValues : Size;

    // What some of the keys give for one query.
    struct Partial {
        float4 sums[kValues / 4];
        float highest, total, padding[2];
    };

    struct Arguments {
        Layer layer;
        Partial* partials;
        uint32_t* arrivals;  // Zero between launches.
        int first_token;
        int appends;  // Whether the token is yet to be cached, which needs one run of queries for each key head.
        int unsplit_pages, split_pages;
    };

    // Merges four values of one query, whose partials lie `kRows` apart, and calls `put(sums, highest, total)`.
    template <class Put>
    static INLINE void merge(const Partial* partials, int count, int four, Put put) {
        float4 sums = {};
        float highest = kNoScore, total = 0.0f;
#pragma unroll 8
        for (int i = 0; i < count; ++i) {
            const Partial& partial = partials[i * kRows];
            const float top = fmaxf(highest, partial.highest);
            const float keep = power_of_two(highest - top), scale = power_of_two(partial.highest - top);
            sums = blend(sums, keep, partial.sums[four], scale);
            total = total * keep + partial.total * scale;
            highest = top;
        }
        put(sums, highest, total);
    }

    static INLINE void run(const Arguments& a) {
        __shared__ uint32_t queries[kRows][Size / 2 + 4];
        __shared__ Partial by_crew[kCrews][kRows];
        __shared__ bool merges;
        const Layer& layer = a.layer;
        const int token = a.first_token + blockIdx.z, warp = warp_index(), crew = Warps::index();
        const bool leads_crew = Warps::member() == 0;
        const int group = layer.heads / layer.kv_heads, runs = divide_up(group, kRows), kv_head = blockIdx.y / runs;
        const int first_head = kv_head * group + blockIdx.y % runs * kRows;
        const int head_count = min(kRows, (kv_head + 1) * group - first_head);

        const Place place = layer.places[token];
        const int skipped = layer.first_seen_by(place.position) / kPagePositions, newest = place.position / kPagePositions;
        const int page_count = newest + 1 - skipped;
        const int splits = page_count <= a.unsplit_pages ? 1 : min(gridDim.x, divide_up(page_count, a.split_pages));
        if (blockIdx.x >= splits) return;
        const int first = skipped + page_count * blockIdx.x / splits, end = skipped + page_count * (blockIdx.x + 1) / splits;
        const Ring<Size> pages = layer.pages_from<Size>(first, place.sequence, kv_head);
        const auto ask_for = [&](int page) {
            if (page < end && leads_crew) prefetch(pages + page, sizeof(Page<Size>));
        };
        constexpr int kAhead = 3;
        UNROLL for (int i = 0; i < kAhead; ++i) ask_for(first + crew + i * kCrews);
        take_turn();

        const int jobs = head_count + (a.appends && end > newest ? 2 : 0);
        NO_UNROLL for (int job = warp; job < jobs; job += kWarps) {
            if (job < head_count) layer.prepare_query<Size>(token, place.position, first_head + job, queries[job]);
            else if (job == head_count) layer.append_key<Size>(token, place.position, kv_head, pages + newest);
            else layer.append_value<Size>(token, place.position, kv_head, pages + newest);
        }
        __syncthreads();

        Running running;
        const int query = Running::query_of(0);
        running.start(0, queries[min(query, head_count - 1)]);
        NO_UNROLL for (int page = first + crew; page < end; page += kCrews) {
            ask_for(page + kAhead * kCrews);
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
        const auto for_each_four = [&](auto work) {
            NO_UNROLL for (int i = threadIdx.x; i < head_count * (kValues / 4); i += kThreads) {
                work(i / (kValues / 4), i % (kValues / 4));
            }
        };
        const auto put_output = [&](int head, int four, float4 sums, float highest, float total) {
            const Result result = layer.result_of(token, first_head + head, highest, total);
            result.put(4 * four, sums.x, sums.y), result.put(4 * four + 2, sums.z, sums.w);
        };
        for_each_four([&](int head, int four) {
            merge(&by_crew[0][head], kCrews, four, [&](float4 sums, float highest, float total) {
                if (splits == 1) return put_output(head, four, sums, highest, total);
                Partial& out = by_split[blockIdx.x * kRows + head];
                out.sums[four] = sums;
                if (four == 0) out.highest = highest, out.total = total;
            });
        });
        if (splits == 1) return;

        __syncthreads();
        if (threadIdx.x == 0) merges = arrives_last(a.arrivals + slot, splits);
        __syncthreads();
        if (!merges) return;
        for_each_four([&](int head, int four) {
            merge(by_split + head, splits, four, [&](auto... merged) { put_output(head, four, merged...); });
        });
    }
};

KERNEL(attend_step_64, AttendStep<64>)
KERNEL(attend_step_128, AttendStep<128>)
KERNEL(attend_step_256, AttendStep<256>)
KERNEL(attend_step_512, AttendStep<512>)
KERNEL(attend_step_576, AttendStep<kLatent>)
