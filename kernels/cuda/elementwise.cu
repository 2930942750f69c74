// The steps between matrices, when there are many tokens.
#include "activations.cuh"
#include "primitives/overlap.cuh"
#include "primitives/warp.cuh"

// Adds a matmul's parts (its splits, or a token's experts) to the residual stream, and normalises that into
// activations. Grid: rows of output.
struct Normalize : Shape {
    static constexpr int kThreads = 512, kBlocksPerSm = 2;

    struct Arguments {
        float* residual;
        Half* output;
        const int* tokens;  // Whose each row of output is; all in order if absent.
        const float* parts;
        const float* shares;  // The weight of each token's each part; 1 if absent.
        Norm norm;
        int width;
        int stride;  // Of the residual stream and of the output.
        int part_count, part_stride, token_stride;
    };

    static INLINE void run(const Arguments& a) {
        take_turn();
        const int64_t token = a.tokens ? a.tokens[blockIdx.x] : blockIdx.x;
        float4* const residual = reinterpret_cast<float4*>(a.residual + token * a.stride);
        const int count = divide_up(a.width, 4);
        float total = 0.0f;
#pragma unroll 2
        for (int i = threadIdx.x; i < count; i += kThreads) {
            float4 values = residual[i];
#pragma unroll 4
            for (int64_t part = 0; part < a.part_count; ++part) {
                const float4 term = reinterpret_cast<const float4*>(a.parts + token * a.token_stride + part * a.part_stride)[i];
                values = blend(values, 1.0f, term, a.shares ? a.shares[token * a.part_count + part] : 1.0f);
            }
            residual[i] = values;
            total += squares(values);
        }
        const float scale = a.norm.scale(Team<kThreads>::sum(total));
        Half* const output = a.output + static_cast<int64_t>(blockIdx.x) * a.stride;
#pragma unroll 2
        for (int i = threadIdx.x; i < count; i += kThreads) {
            store_activations(output, 4 * i, residual[i] * __ldg(reinterpret_cast<const float4*>(a.norm.weight) + i), scale);
        }
    }
};

// For gate and up matrices of unlike formats, which cannot share tiles. Grid: rows.
struct Swiglu : Shape {
    struct Arguments {
        const float* input;  // A row has `columns` gates, then as many ups.
        Half* output;
        Activation activation;
        int columns, output_stride;
    };

    static INLINE void run(const Arguments& a) {
        take_turn();
        const int64_t row = blockIdx.x;
        const float* const gates = a.input + 2 * row * a.columns;
        NO_UNROLL for (int i = threadIdx.x; i < a.columns; i += kThreads) {
            store_activation(a.output + row * a.output_stride, i, a.activation(gates[i], gates[a.columns + i]));
        }
    }
};

KERNEL(normalize, Normalize)
KERNEL(swiglu_apart, Swiglu)
