// Gates that no matrix applies by itself.
#include "parts.cuh"
#include "primitives/overlap.cuh"
#include "primitives/warp.cuh"

// For gate and up matrices of unlike formats, which cannot share tiles. Grid: rows.
struct GateApart : Shape {
    static constexpr int kThreads = 512;

    struct Arguments {
        const float* input;  // A row has `columns` gates, then as many ups.
        Half* output;
        Activation activation;
        int columns, output_stride;
    };

    template <class Site = OwnLaunch>
    static INLINE void run(const Arguments& a, const Site& site = {}) {
        site.take_turn();
        const int64_t row = site.block.x;
        const float* const gates = a.input + 2 * row * a.columns;
        NO_UNROLL for (int i = threadIdx.x; i < a.columns; i += kThreads) {
            store_activation(a.output + row * a.output_stride, i, a.activation(gates[i], gates[a.columns + i]));
        }
    }
};

// Multiplies what attention has mixed by the sigmoid of its gates. Grid: tokens × runs of columns.
struct GateHeads : Shape {
    static constexpr int kThreads = 512, kRows = 4 * kThreads;

    struct Arguments {
        Half* mixed;
        Parts gates;
        int columns, stride;
    };

    template <class Site = OwnLaunch>
    static INLINE void run(const Arguments& a, const Site& site = {}) {
        site.take_turn();
        const int column = site.block.y * kRows + 4 * threadIdx.x;
        if (column >= a.columns) return;
        Half* const row = a.mixed + static_cast<int64_t>(site.block.x) * a.stride;
        const float4 mixed = load_activations(row, column);
        float4 sums[1] = {};
        a.gates.add_to(sums, site.block.x, [&](int) { return column / 4; });
        const float4 gates = sums[0];
        const float4 shares = {sigmoid(gates.x), sigmoid(gates.y), sigmoid(gates.z), sigmoid(gates.w)};
        store_activations(row, column, mixed * shares, 1.0f);
    }
};

// Makes one layer's part of the plan's `LayerInputs`, and gates it. Grid: tokens.
struct GateLayerInput : Shape {
    static constexpr int kThreads = 512;

    struct Arguments {
        const float *projected, *looked_up;  // The part's start in the first token's rows.
        Half* output;
        Parts gates;
        Norm norm;
        Activation activation;
        float table_scale;
        int size, projected_stride, looked_up_stride, output_stride, padding;
    };

    template <class Site = OwnLaunch>
    static INLINE void run(const Arguments& a, const Site& site = {}) {
        const int64_t token = site.block.x;
        const float* const projected = a.projected + token * a.projected_stride;
        const float* const looked_up = a.looked_up + token * a.looked_up_stride;
        // Both were written before the first layer.
        float total = 0.0f;
        NO_UNROLL for (int i = threadIdx.x; i < a.size; i += kThreads)
            total += projected[i] * projected[i];
        const float scale = a.norm.scale(Team<kThreads>::sum(total));
        site.take_turn();
        NO_UNROLL for (int i = threadIdx.x; i < a.size; i += kThreads) {
            const float input = projected[i] * scale * __ldg(a.norm.weight + i) + looked_up[i] * a.table_scale;
            float gate = 0.0f;
            NO_UNROLL for (int64_t part = 0; part < a.gates.count; ++part) {
                gate += a.gates.start[token * a.gates.token_stride + part * a.gates.part_stride + i];
            }
            store_activation(a.output + token * a.output_stride, i, a.activation(gate, input));
        }
    }
};

KERNEL(gate_apart, GateApart)
KERNEL(gate_heads, GateHeads)
KERNEL(gate_layer_input, GateLayerInput)
