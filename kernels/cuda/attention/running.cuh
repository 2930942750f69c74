// A warp's running attention (the flash recurrence) for a few queries that share a cache.
//
// A lane works for `kOwn` of the `kQueries` queries: `query_of(i)` for each. After `finish` it knows their `highest`
// score and the `total` of their powers, and `for_each_sum` gives its share of their weighted values.
#pragma once

#include "attention/cache.cuh"
#include "attention/crew.cuh"
#include "attention/softmax.cuh"

#if HAS_TENSOR_CORES

// `Own` is 2 for all 16 rows of a fragment, or 1 for eight rows in half the registers.
template <int Size, int Own, class Crew>
struct RunningAttention : Softmax<Own> {
    static constexpr int kSteps = Size / 16 / Crew::kWarps;
    const int first_step = Crew::member() * kSteps;
    // Eight rows come from shared memory each time, which leaves the registers to a whole page in flight.
    const uint32_t* shared_query;
    uint32_t queries[Own][kSteps][2];
    // With eight rows, the fragment's lower half takes the next eight values of the head.
    float sums[kSteps * Own][4] = {};

    INLINE void start(int i, const uint32_t* query) {
        query += 8 * first_step + lane_in_quad();
        if (Own == 1) shared_query = query;
        else UNROLL
            for (int half = 0; half < 2 * kSteps; ++half) queries[i][half / 2][half % 2] = query[4 * half];
    }

    // Takes in pages whose first position is `first`. Query `i` sees `window` positions, up to `last[i]`. A page in
    // slow memory is loaded whole and `Early`.
    template <int Pages, bool Early = false>
    INLINE void add(const Page<Size>* pages, int first, const int (&last)[Own], int window) {
        float scores[2 * Pages][4] = {};
        uint4 early_keys[kSteps], early_values[kSteps];
        if constexpr (Early) {
            static_assert(Pages == 1);
            UNROLL for (int step = 0; step < kSteps; ++step)
                early_keys[step] = pages->keys_at(first_step + step);
            UNROLL for (int step = 0; step < kSteps; ++step)
                early_values[step] = pages->values_at(first_step + step);
            __syncwarp();  // Or some loads would be put off until others have arrived.
        }
        UNROLL for (int step = 0; step < kSteps; ++step) {
            if (Own == 1)
                queries[0][step][0] = shared_query[8 * step], queries[0][step][1] = shared_query[8 * step + 4];
            const Fragment query = {{{queries[0][step][0]},
                                     {queries[Own - 1][step][0]},
                                     {queries[0][step][1]},
                                     {queries[Own - 1][step][1]}}};
            UNROLL for (int page = 0; page < Pages; ++page) {
                const uint4 keys = Early ? early_keys[step] : pages[page].keys_at(first_step + step);
                mma(scores[2 * page], query, keys.x, keys.y);
                mma(scores[2 * page + 1], query, keys.z, keys.w);
            }
        }
        Crew::template add_up<2 * Pages * Own>([&](int i) { return &scores[i / Own][i % Own * 2]; });

        uint32_t powers[Own][2 * Pages];
        float fades[Own];
        this->weigh(scores, first, [](int n) { return 8 * n + 2 * lane_in_quad(); }, last, window, powers, fades);
        if (this->any_fades(fades)) this->fade(sums, fades);

        UNROLL for (int page = 0; page < Pages; ++page) {
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const Pair front = {powers[0][2 * page]}, back = {powers[0][2 * page + 1]};
                const uint4 values = Early ? early_values[step] : pages[page].values_at(first_step + step);
                if constexpr (Own == 1) {
                    mma(sums[step], {{front, {0}, back, {0}}}, values.x, values.y);
                    mma(sums[step], {{{0}, front, {0}, back}}, values.z, values.w);
                } else {
                    const Fragment shares = {{front, {powers[1][2 * page]}, back, {powers[1][2 * page + 1]}}};
                    mma(sums[2 * step], shares, values.x, values.y);
                    mma(sums[2 * step + 1], shares, values.z, values.w);
                }
            }
        }
    }

    // Calls `put(index in the head, sum there, next sum)` for query `i`.
    template <class Put>
    INLINE void for_each_sum(int i, Put put) const {
        UNROLL for (int n = 0; n < 2 * kSteps; ++n) {
            const float* const two = Own == 1 ? &sums[n / 2][n % 2 * 2] : &sums[n][2 * i];
            put(16 * first_step + 8 * n + 2 * lane_in_quad(), two[0], two[1]);
        }
    }
};

#else

// One query for the warp, with plain arithmetic on the same pages.
template <int Size, int, class Crew>
struct RunningAttention {
    static constexpr int kOwn = 1, kQueries = 1, kSteps = Size / 16 / Crew::kWarps;
    const int first_step = Crew::member() * kSteps;
    float2 query[kSteps][2];
    float highest[1] = {kNoScore}, total[1] = {};
    float sums[kSteps][2] = {};

    static INLINE int query_of(int) { return 0; }

    INLINE void start(int, const uint32_t* halves) {
        halves += 8 * first_step + lane_in_quad();
        UNROLL for (int half = 0; half < 2 * kSteps; ++half)
            query[half / 2][half % 2] = widen(halves[4 * half]);
    }

    static INLINE float dot(float sum, const float2 (&a)[2], uint32_t front, uint32_t back) {
        const float2 b0 = widen(front), b1 = widen(back);
        return fmaf(a[1].y, b1.y, fmaf(a[1].x, b1.x, fmaf(a[0].y, b0.y, fmaf(a[0].x, b0.x, sum))));
    }

    template <int Pages, bool = false>
    INLINE void add(const Page<Size>* pages, int first, const int (&last)[1], int window) {
        NO_UNROLL for (const Page<Size>* page = pages; page < pages + Pages; ++page, first += kPagePositions) {
            float scores[2] = {};
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const uint4 keys = page->keys_at(first_step + step);
                scores[0] = dot(scores[0], query[step], keys.x, keys.y);
                scores[1] = dot(scores[1], query[step], keys.z, keys.w);
            }
            Crew::template add_up<1>([&](int) { return scores; });
            UNROLL for (int n = 0; n < 2; ++n) {
                const float score = sum_lanes<4>(scores[n]);
                scores[n] = is_hidden(first + 8 * n + quad_index(), last[0], window) ? minus_infinity() : score;
            }
            const float top = max_lanes<32>(fmaxf(highest[0], fmaxf(scores[0], scores[1])));
            const float fade = power_of_two(highest[0] - top);
            float2 powers[2];
            UNROLL for (int n = 0; n < 2; ++n) {
                const float power = power_of_two(scores[n] - top);
                powers[n] = {__shfl_sync(kAllLanes, power, 8 * lane_in_quad()),
                             __shfl_sync(kAllLanes, power, 8 * lane_in_quad() + 4)};
            }
            highest[0] = top;
            total[0] = total[0] * fade + powers[0].x + powers[0].y + powers[1].x + powers[1].y;
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const uint4 values = page->values_at(first_step + step);
                sums[step][0] = dot(sums[step][0] * fade, powers, values.x, values.y);
                sums[step][1] = dot(sums[step][1] * fade, powers, values.z, values.w);
            }
        }
    }

    INLINE void finish() {
        total[0] = sum_lanes<4>(total[0]);
        UNROLL for (auto& two : sums) {
            UNROLL for (float& sum : two)
                sum = sum_lanes<4>(sum);
        }
    }

    static INLINE bool leads_query() { return lane_index() == 0; }

    template <class Put>
    INLINE void for_each_sum(int, Put put) const {
        UNROLL for (int n = 0; n < 2 * kSteps; ++n) {
            const float sum = sums[n / 2][n % 2], next = __shfl_down_sync(kAllLanes, sum, 4);
            if (lane_index() % 8 == 0) put(16 * first_step + 8 * n + quad_index(), sum, next);
        }
    }
};

#endif
