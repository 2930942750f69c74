// A warp's running product of `RowTiles` × 16 rows and `Tokens` tokens, on whatever the architecture multiplies with.
//
// A Stage is one slice of the tokens' activations in shared memory; `destination` is where a token's 16-byte chunk
// of it goes. After `finish`, `sums[tile][n]` is laid out as `mma` leaves it, for tokens 8n to 8n + 7.
#pragma once

#include "weights/tile.cuh"

#if HAS_TENSOR_CORES

template <int RowTiles, int Tokens>
struct Product {
    using Stage = uint4[Tokens][8];
    float sums[RowTiles][Tokens / 8][4] = {};

    // Swizzled, so that eight tokens' same chunk fall in different banks.
    static INLINE uint4* destination(Stage& stage, int token, int chunk) { return &stage[token][chunk ^ token % 8]; }

#if HAS_WARPGROUPS
    static constexpr int kStagesInUse = 2;  // The last step of one still runs when the next begins.
    static constexpr int kIdleStep = 2;     // Before this step, enough is running to cover other work.

    static INLINE void await_stage() {
        warpgroup_publish();
        __syncthreads();
    }

    INLINE void add(Fragment (&weights)[RowTiles], Stage& stage, int step) {
        UNROLL for (Fragment& fragment : weights) {
            UNROLL for (Pair& pair : fragment.pairs)
                pin(pair.bits);
        }
        warpgroup_begin();
        UNROLL for (int tile = 0; tile < RowTiles; ++tile) {
            warpgroup_mma(sums[tile], weights[tile], describe_tile(stage) + 2 * step);
        }
        warpgroup_commit();
        warpgroup_wait<1>();
    }

    INLINE void finish() {
        warpgroup_wait<0>();
        UNROLL for (auto& tile : sums) {
            UNROLL for (auto& four : tile) {
                UNROLL for (float& sum : four)
                    pin(sum);
            }
        }
    }
#else
    static constexpr int kStagesInUse = 1, kIdleStep = 0;

    static INLINE void await_stage() { __syncthreads(); }

    INLINE void add(Fragment (&weights)[RowTiles], Stage& stage, int step) {
        const int lane = lane_index();
        const uint4* const first = destination(stage, lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
        UNROLL for (int n = 0; n < Tokens / 8; n += 2) {
            const uint4 b = load_matrices(first + 64 * n);
            UNROLL for (int tile = 0; tile < RowTiles; ++tile) {
                mma(sums[tile][n], weights[tile], b.x, b.y);
                mma(sums[tile][n + 1], weights[tile], b.z, b.w);
            }
        }
    }

    INLINE void finish() {}
#endif
};

#else

// Each lane sums its own four columns for every token, and its quad adds them up at the end.
template <int RowTiles, int Tokens>
struct Product {
    using Stage = float4[Tokens][kSteps][4];
    static constexpr int kStagesInUse = 1, kIdleStep = 0;
    float partial[RowTiles][2][Tokens] = {};
    float sums[RowTiles][Tokens / 8][4];

    static INLINE void await_stage() { __syncthreads(); }

    static INLINE float2* destination(Stage& stage, int token, int chunk) {
        return reinterpret_cast<float2*>(stage[token][chunk / 2]) + chunk % 2;
    }

    INLINE void add(Fragment (&weights)[RowTiles], Stage& stage, int step) {
        UNROLL for (int token = 0; token < Tokens; ++token) {
            const float4 x = stage[token][step][lane_in_quad()];
            UNROLL for (int tile = 0; tile < RowTiles; ++tile) {
                UNROLL for (int row = 0; row < 2; ++row) {
                    const Pair front = weights[tile].pairs[row], back = weights[tile].pairs[2 + row];
                    float& sum = partial[tile][row][token];
                    sum = fmaf(back.y, x.w, fmaf(back.x, x.z, fmaf(front.y, x.y, fmaf(front.x, x.x, sum))));
                }
            }
        }
    }

    INLINE void finish() {
        UNROLL for (int tile = 0; tile < RowTiles; ++tile) {
            UNROLL for (int n = 0; n < Tokens / 8; ++n) {
                UNROLL for (int i = 0; i < 4; ++i) {
                    const float* const own = &partial[tile][i / 2][8 * n + i % 2];
                    sums[tile][n][i] = trade(trade(own[0], own[2], 1), trade(own[4], own[6], 1), 2);
                }
            }
        }
    }
};

#endif
