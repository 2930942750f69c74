// Attention for many tokens.
#include "attention/layer.cuh"
#include "attention/worker.cuh"
#include "primitives/overlap.cuh"

// Fills the cache, and turns the queries into f16. Grid: tokens × shares of the heads, which warps take in turn.
template <int Size>
struct PrepareHeads : Shape {
    static constexpr int kRows = kThreads / 32;

    struct Arguments {
        Layer layer;
        uint32_t* queries;
    };

    static INLINE void run(const Arguments& a) {
        take_turn();
        const Layer& layer = a.layer;
        const int token = blockIdx.x, first = blockIdx.y * kRows + warp_index(), step = gridDim.y * kRows;
        const Place place = layer.places[token];
        NO_UNROLL for (int head = first; head < layer.heads; head += step)
            layer.prepare_query<Size>(token, place.position, head,
                                      a.queries + (token * layer.heads + head) * (Size / 2));
        if (!layer.keys.start) return;
        // From the other end, whose warps had the fewest queries.
        const uint32_t index = static_cast<uint32_t>(place.position) / kPagePositions;
        NO_UNROLL for (uint32_t own = step - 1 - first; own < 2 * layer.kv_heads; own += step) {
            Page<Size>* const page = layer.pages_from<Size>(index, place.sequence, own / 2) + index;
            if (own % 2) layer.append_value<Size>(token, place.position, own / 2, page);
            else layer.append_key<Size>(token, place.position, own / 2, page);
        }
    }
};

// One span of tokens against its sequence's cache. The queries of a key head are numbered by token, then by head.
// Grid: a block for each run of queries of each key head.
template <int Size>
struct AttendPrompt : Shape {
    using Running = PromptWorker<Size>;
    using Warps = typename Running::Sharing;
    static constexpr int kThreads = kPromptThreads, kBlocksPerSm = Running::kBlocksPerSm;
    static constexpr int kRows = Warps::kCrews * Running::kQueries, kPages = Running::kPages,
                         kStages = Running::kStages;
    using Stage = uint4[kPages * sizeof(Page<Size>) / 16];
    static constexpr int kAlignment = HAS_WARPGROUPS ? 1024 : 16;
    static constexpr int kSharedBytes = kStages * sizeof(Stage) + kAlignment, kChunks = sizeof(Stage) / 16 / kThreads;

    struct Arguments {
        Layer layer;
        const uint32_t* queries;
        Place place;  // Of the span's first token.
        int first_token, tokens;
    };

    static INLINE void run(const Arguments& a) {
        take_turn();
        const Layer& layer = a.layer;
        const int group = layer.heads / layer.kv_heads, count = a.tokens * group, kv_head = blockIdx.x % layer.kv_heads;
        // The last queries see the most keys, so they start first.
        const int block_start = (gridDim.x - 1 - blockIdx.x) / layer.kv_heads * kRows;
        const int warp_start = block_start + Warps::index() * Running::kQueries;
        const auto position_of = [&](int query) { return a.place.position + min(query, count - 1) / group; };

        Running running;
        int last[Running::kOwn], tokens[Running::kOwn], heads[Running::kOwn];
        UNROLL for (int i = 0; i < Running::kOwn; ++i) {
            const int query = warp_start + Running::query_of(i);
            last[i] = position_of(query);
            tokens[i] = a.first_token + last[i] - a.place.position;
            heads[i] = kv_head * group + query % group;
            running.start(i, a.queries + (tokens[i] * layer.heads + heads[i]) * (Size / 2));
        }

        constexpr int kPositions = kPages * kPagePositions;
        const int warp_last = warp_start < count ? position_of(warp_start + Running::kQueries - 1) : -1;
        const int warp_first = layer.first_seen_by(position_of(warp_start));
        const int skipped = layer.first_seen_by(position_of(block_start)) / kPositions;
        const int rounds = position_of(block_start + kRows - 1) / kPositions + 1 - skipped;
        const CacheRing<Size> ring = layer.pages_from<Size>(skipped * kPages, a.place.sequence, kv_head);
        const auto cached = [&](int round) { return ring + (skipped + round) * kPages; };
        const auto add = [&](int round, const void* stage, auto go_on) {
            const int first = (skipped + round) * kPositions;
            running.add_stage(stage, first, first <= warp_last && first + kPositions > warp_first, last, layer.window,
                              go_on);
        };
        if constexpr (kStages == 0) {
            NO_UNROLL for (int round = 0; round < rounds; ++round)
                add(round, cached(round), [] {});
        } else {
            uint8_t* const shared = dynamic_shared<uint8_t>();
            Stage* const stages = reinterpret_cast<Stage*>(shared + (0 - shared_address(shared)) % kAlignment);
            pipeline<kChunks, Running::kAhead>(
                rounds, [&](uint32_t i, int chunk) { return Running::source(cached(i), chunk); },
                [&](uint32_t i, int chunk) { return stages[i % kStages] + Running::destination(chunk); }, [](int) {},
                [&](uint32_t i, auto go_on) {
                    Running::await_stage();
                    add(i, stages[i % kStages], go_on);
                });
        }

        running.finish();
        UNROLL for (int i = 0; i < Running::kOwn; ++i) {
            Result result = layer.result_of(tokens[i], heads[i], running.highest[i], running.total[i]);
            if (warp_start + Running::query_of(i) >= count) result.size = 0;
            running.for_each_sum(i, [&](int index, float x, float y) { result.put(index, x, y); });
        }
    }
};

#define PROMPT_KERNELS(Size)                         \
    KERNEL(prepare_heads_##Size, PrepareHeads<Size>) \
    KERNEL(attend_prompt_##Size, AttendPrompt<Size>)

PROMPT_KERNELS(64)
PROMPT_KERNELS(128)
PROMPT_KERNELS(256)
PROMPT_KERNELS(512)
PROMPT_KERNELS(576)
