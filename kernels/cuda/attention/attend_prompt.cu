// Attention for many tokens.
#include "attention/softmax.cuh"
#include "primitives/overlap.cuh"

// Fills the cache, and turns the queries into f16. Grid: tokens × a warp for each query, key and value head.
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
        const int token = blockIdx.x, head = blockIdx.y * kRows + warp_index(), kv_head = head - layer.heads;
        const Place place = layer.places[token];
        if (head < layer.heads) {
            layer.prepare_query<Size>(token, place.position, head, a.queries + (token * layer.heads + head) * (Size / 2));
        } else if (kv_head < layer.kv_heads) {
            layer.append_key<Size>(token, place, kv_head);
        } else if (kv_head < 2 * layer.kv_heads) {
            layer.append_value<Size>(token, place, kv_head - layer.kv_heads);
        }
    }
};

// One span of tokens against its sequence's cache. The queries of a key head are numbered by token, then by head.
// Grid: key heads × blocks of queries.
template <int Size>
struct AttendPrompt : Shape {
    using Running = RunningAttention<Size, 2>;
    static constexpr int kRows = kThreads / 32 * Running::kQueries;
    static constexpr int kPages = smaller(4, (HAS_ASYNC_COPY ? 512 : 256) / Size), kStages = 2;
    using Stage = Page<Size>[kPages];
    static constexpr int kSharedBytes = kStages * sizeof(Stage), kChunks = sizeof(Stage) / 16 / kThreads;

    struct Arguments {
        Layer layer;
        const uint32_t* queries;
        Place place;  // Of the span's first token.
        int first_token, tokens;
    };

    static INLINE void run(const Arguments& a) {
        take_turn();
        const Layer& layer = a.layer;
        const int group = layer.heads / layer.kv_heads, count = a.tokens * group;
        // The last queries see the most keys, so they start first.
        const int block_start = (gridDim.y - 1 - blockIdx.y) * kRows;
        const int warp_start = block_start + warp_index() * Running::kQueries;
        const auto position_of = [&](int query) { return a.place.position + min(query, count - 1) / group; };

        Running running;
        int last[Running::kOwn], tokens[Running::kOwn], heads[Running::kOwn];
        UNROLL for (int i = 0; i < Running::kOwn; ++i) {
            const int query = warp_start + Running::query_of(i);
            last[i] = position_of(query);
            tokens[i] = a.first_token + last[i] - a.place.position;
            heads[i] = blockIdx.x * group + query % group;
            running.start(i, a.queries + (tokens[i] * layer.heads + heads[i]) * (Size / 2));
        }

        constexpr int kPositions = kPages * kPagePositions;
        const int warp_last = warp_start < count ? position_of(warp_start + Running::kQueries - 1) : -1;
        const Page<Size>* const pages = layer.pages_of<Size>(a.place.sequence, blockIdx.x);
        Stage* const stages = dynamic_shared<Stage>();
        pipeline<kChunks, kStages - 1>(
            position_of(block_start + kRows - 1) / kPositions + 1,
            [&](uint32_t i, int chunk) { return reinterpret_cast<const uint4*>(pages + i * kPages) + chunk * kThreads + threadIdx.x; },
            [&](uint32_t i, int chunk) { return reinterpret_cast<uint4*>(stages[i % kStages]) + chunk * kThreads + threadIdx.x; },
            [](int) {},
            [&](int i, auto go_on) {
                __syncthreads();
                go_on();
                if (i * kPositions <= warp_last) running.template add<kPages>(stages[i % kStages], i * kPositions, last);
            });

        running.finish();
        UNROLL for (int i = 0; i < Running::kOwn; ++i) {
            const bool real = warp_start + Running::query_of(i) < count;
            const float scale = __fdividef(1.0f, running.total[i]);
            running.for_each_sum(i, [&](int index, float x, float y) {
                if (real) layer.put_output(tokens[i], heads[i], index, x * scale, y * scale);
            });
        }
    }
};

#define PROMPT_KERNELS(Size)                       \
    KERNEL(prepare_heads_##Size, PrepareHeads<Size>) \
    KERNEL(attend_prompt_##Size, AttendPrompt<Size>)

PROMPT_KERNELS(64)
PROMPT_KERNELS(128)
PROMPT_KERNELS(256)
