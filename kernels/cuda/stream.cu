// Adds the results of matrices to the residual stream, where no matvec does so itself.
#include "parts.cuh"
#include "primitives/memory.cuh"
#include "primitives/overlap.cuh"

// Adds pending parts to the stream, and normalises that into activations. With no parts, any rows of floats may stand
// for the stream. Grid: rows of output.
struct Normalize : Shape {
    static constexpr int kThreads = 512, kBlocksPerSm = 2;

    struct Arguments {
        float* residual;
        Half* output;
        const int* tokens;  // Whose each row of output is; all in order if absent.
        Parts parts;
        Norm norm;
        int width, stride, output_stride, padding;
    };

    static INLINE void run(const Arguments& a) {
        if (blockIdx.x == 0 && warp_index() == 0) prefetch(a.norm.weight, divide_up(a.width, 4) * sizeof(float4));
        take_turn();
        const int64_t token = a.tokens ? a.tokens[blockIdx.x] : blockIdx.x;
        float4* const residual = reinterpret_cast<float4*>(a.residual + token * a.stride);
        const int count = divide_up(a.width, 4);
        float total = 0.0f;
#pragma unroll 2
        for (int i = threadIdx.x; i < count; i += kThreads) {
            const float4 values = a.parts.add_to(residual[i], token, i);
            if (a.parts.count) residual[i] = values;
            total += squares(values);
        }
        const float scale = a.norm.scale(Team<kThreads>::sum(total));
        Half* const output = a.output + static_cast<int64_t>(blockIdx.x) * a.output_stride;
#pragma unroll 2
        for (int i = threadIdx.x; i < count; i += kThreads) {
            store_activations(output, 4 * i, residual[i] * __ldg(reinterpret_cast<const float4*>(a.norm.weight) + i),
                              scale);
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
        __syncthreads();
        UNROLL for (float4& four : row)
            four = four * scale;
    }

    static INLINE void run(const Arguments& a) {
        const int warp = warp_index();
        const float* const weight = warp == 0 ? a.norm.weight : warp == 1 ? a.main_norm.weight : a.side_norm.weight;
        if (blockIdx.x == 0 && warp < 3 && weight) prefetch(weight, divide_up(a.width, 4) * sizeof(float4));
        take_turn();

        const int64_t token = blockIdx.x;
        float4* const residual = reinterpret_cast<float4*>(a.residual + token * a.stride);
        Row stream = {}, main = {}, side = {};
        for_each(a, [&](int own, int i) {
            stream[own] = residual[i];
            if (a.side) side[own] = reinterpret_cast<const float4*>(a.side + token * a.side_stride)[i];
        });
        const float gate = a.gates ? sigmoid(a.gates[token * a.gate_stride]) : 1.0f;
#pragma unroll 2
        for (int part = 0; part < a.main.count; ++part) {
            for_each(a, [&](int own, int i) { main[own] = a.main.add_one(main[own], token, part, i); });
        }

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
