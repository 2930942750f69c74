// Adds the results of matrices to the residual stream, where no matvec does so itself.
#include "parts.cuh"
#include "primitives/memory.cuh"
#include "primitives/overlap.cuh"

// Adds pending parts to the stream, and normalises that into activations. With no parts, any rows of floats may stand
// for the stream. Grid: rows of output.
struct Normalize : Shape {
    static constexpr int kThreads = 512, kBlocksPerSm = 2, kAtOnce = 2;

    struct Arguments {
        float* residual;
        Half* output;
        const int* tokens;  // Whose each row of output is; all in order if absent.
        Parts parts;
        Norm norm;
        int width, stride, output_stride, padding;
    };

    template <class Site = OwnLaunch>
    static INLINE void run(const Arguments& a, const Site& site = {}) {
        constexpr uint32_t kRound = kAtOnce * kThreads;
        const uint32_t count = divide_up(a.width, 4);
        const auto index = [&](uint32_t first, int own) { return first + own * kThreads + threadIdx.x; };
        const auto load = [&](float4(&to)[kAtOnce], const float* row, uint32_t first) {
            UNROLL for (int own = 0; own < kAtOnce; ++own)
                to[own] = reinterpret_cast<const float4*>(row)[min(index(first, own), count - 1)];
        };
        // The last round's values stay in registers, and most models have only one.
        float4 values[kAtOnce], weights[kAtOnce];
        const uint32_t last = (count - 1) / kRound * kRound;
        load(weights, a.norm.weight, last);
        site.take_turn();

        const int64_t token = a.tokens ? a.tokens[site.block.x] : site.block.x;
        float* const residual = a.residual + token * a.stride;
        float total = 0.0f;
        NO_UNROLL for (uint32_t first = 0; first <= last; first += kRound) {
            UNROLL for (int own = 0; own < kAtOnce; ++own) {
                const uint32_t i = index(first, own);
                values[own] = i < count ? reinterpret_cast<const float4*>(residual)[i] : float4{};
            }
            a.parts.add_to(values, token, [&](int own) { return min(index(first, own), count - 1); });
            UNROLL for (int own = 0; own < kAtOnce; ++own) {
                if (index(first, own) >= count) break;
                if (a.parts.count) reinterpret_cast<float4*>(residual)[index(first, own)] = values[own];
                total += squares(values[own]);
            }
        }
        const float scale = a.norm.scale(Team<kThreads>::sum(total));
        Half* const output = a.output + static_cast<int64_t>(site.block.x) * a.output_stride;
        NO_UNROLL for (uint32_t first = last;; first -= kRound) {
            UNROLL for (int own = 0; own < kAtOnce; ++own) {
                if (index(first, own) < count)
                    store_activations(output, 4 * index(first, own), values[own] * weights[own], scale);
            }
            if (first == 0) break;
            load(values, residual, first - kRound), load(weights, a.norm.weight, first - kRound);
        }
    }
};

// The stream becomes `(stream + norm(main_norm(main) + side_norm(side) × sigmoid(gate))) × scale`, where any norm, the
// side and its gate may be absent. Grid: tokens.
struct Settle : Shape {
    static constexpr int kThreads = 512, kFours = 4, kRows = 4 * kFours * kThreads;  // The widest stream.
    using Row = float4[kFours];

    struct Arguments {
        float* residual;
        const float *side, *gates;
        Parts main;
        Norm main_norm, side_norm, norm;
        float scale;
        int width, stride, side_stride, gate_stride, padding;
    };

    // Calls `work(own index, index in the row)` for this thread's share of a row.
    template <class Work>
    static INLINE void for_each(const Arguments& a, Work work) {
        UNROLL for (int own = 0; own < kFours; ++own) {
            if (4 * (own * kThreads + threadIdx.x) < a.width) work(own, own * kThreads + threadIdx.x);
        }
    }

    static INLINE void apply(const Arguments& a, const Norm& norm, Row& row) {
        if (!norm.weight) return;
        float total = 0.0f;
        for_each(a, [&](int own, int i) {
            total += squares(row[own]);
            row[own] = row[own] * __ldg(reinterpret_cast<const float4*>(norm.weight) + i);
        });
        const float scale = norm.scale(Team<kThreads>::sum(total));
        Team<kThreads>::sync();
        UNROLL for (float4& four : row)
            four = four * scale;
    }

    template <class Site = OwnLaunch>
    static INLINE void run(const Arguments& a, const Site& site = {}) {
        const int warp = warp_index();
        const float* const weight = warp == 0 ? a.norm.weight : warp == 1 ? a.main_norm.weight : a.side_norm.weight;
        if (site.block.x == 0 && warp < 3 && weight) prefetch(weight, divide_up(a.width, 4) * sizeof(float4));
        site.take_turn();

        const int64_t token = site.block.x;
        float4* const residual = reinterpret_cast<float4*>(a.residual + token * a.stride);
        Row stream = {}, main = {}, side = {};
        for_each(a, [&](int own, int i) {
            stream[own] = residual[i];
            if (a.side) side[own] = reinterpret_cast<const float4*>(a.side + token * a.side_stride)[i];
        });
        const float gate = a.gates ? sigmoid(a.gates[token * a.gate_stride]) : 1.0f;
        a.main.add_to(main, token, [&](int own) { return min(own * kThreads + threadIdx.x, (a.width - 1) / 4); });

        apply(a, a.main_norm, main);
        apply(a, a.side_norm, side);
        UNROLL for (int own = 0; own < kFours; ++own)
            main[own] = blend(main[own], 1.0f, side[own], gate);
        apply(a, a.norm, main);
        for_each(a, [&](int own, int i) { residual[i] = blend(stream[own], a.scale, main[own], a.scale); });
    }
};

KERNEL(normalize, Normalize)
KERNEL(settle, Settle)
