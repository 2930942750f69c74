// The inputs of matrices: rows of f16, shuffled within each 16.
//
// Tensor cores give a lane the columns 2t, 2t + 1, 2t + 8 and 2t + 9. The shuffle puts four consecutive values there,
// which is what one entry of a codebook covers. Rows are padded with finite values, which meet weights of zero.
#pragma once

#include "primitives/pair.cuh"

using Half = uint16_t;

// Where a column is stored.
INLINE int shuffled(int column) { return (column & ~14) | (column & 2) << 2 | (column & 12) >> 1; }

INLINE void store_activation(Half* row, int column, float value) { row[shuffled(column)] = narrow_clamped(value); }

// `column` is a multiple of 4. Returns the halves.
INLINE uint2 store_activations(Half* row, int column, float4 values, float scale) {
    uint32_t* const pairs = reinterpret_cast<uint32_t*>(row + shuffled(column));
    return {pairs[0] = narrow_clamped(values.x * scale, values.y * scale),
            pairs[4] = narrow_clamped(values.z * scale, values.w * scale)};
}

INLINE float4 load_activations(const Half* row, int column) {
    const uint32_t* const pairs = reinterpret_cast<const uint32_t*>(row + shuffled(column));
    return {widen(pairs[0]).x, widen(pairs[0]).y, widen(pairs[4]).x, widen(pairs[4]).y};
}

INLINE float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float squares(float4 a) { return a.x * a.x + a.y * a.y + a.z * a.z + a.w * a.w; }

// sum × keep + term × scale
INLINE float4 blend(float4 sum, float keep, float4 term, float scale) {
    return {sum.x * keep + term.x * scale, sum.y * keep + term.y * scale, sum.z * keep + term.z * scale,
            sum.w * keep + term.w * scale};
}

INLINE float silu(float x) { return x * sigmoid(x); }

// How a gate and its up value combine, as the plan's `Activation` has it.
struct Activation {
    float slope, cubic, limit, offset;

    INLINE float operator()(float gate, float up) const {
        const float capped = fminf(gate, limit);
        return capped * sigmoid(capped * (slope + cubic * gate * gate)) * (fmaxf(fminf(up, limit), -limit) + offset);
    }
};

// What becomes of a matrix's result.
enum Ending : int {
    kStore,  // As f32.
    kAdd,    // To the residual stream.
    kGated,  // Each tile's upper rows gate its lower ones, into activations.
};

// RMS normalisation. `weight` is padded with zeros, like the rows it meets. An inverse width of 0 and an epsilon
// of 1 leave the size as it is.
struct Norm {
    const float* weight;
    float inverse_width, epsilon;

    INLINE float scale(float sum_of_squares) const { return rsqrtf(sum_of_squares * inverse_width + epsilon); }
};
