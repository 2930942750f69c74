// A gated delta net (see the plan's `DeltaNet`), in the three stages that both its ways of running share: mix the
// channels over time, advance the state, and gate the result.
//
// A slot is one head's channels: the queries' come first, then the keys', then the values'.
#pragma once

#include "activations.cuh"
#include "primitives/memory.cuh"
#include "primitives/overlap.cuh"

constexpr int kHeadSize = 128, kTaps = 4;

// All that two columns of the state need of a token, besides its query and key.
struct alignas(16) Update {
    float2 value;  // Times the strength.
    float decay;
    float forgetting;  // The decay times the strength.
};

struct Net {
    float4* states;   // By sequence, value head and column.
    float4* history;  // By sequence, position modulo the taps, and slot: the channels before they are mixed.
    const Place* places;
    const float* projections;  // By token: slots, gates, strengths and decays.
    const float4* taps;
    const float* decay_rates;
    Half* output;
    Norm norm;
    int key_heads, value_heads, neighbours;
    int strengths_at, decays_at, token_stride, output_stride, padding;

    INLINE int slots() const { return 2 * key_heads + value_heads; }
    INLINE int query_slot(int head) const { return head / neighbours % key_heads; }
    INLINE int key_slot(int head) const { return key_heads + query_slot(head); }
    INLINE int value_slot(int head) const { return 2 * key_heads + head; }

    INLINE const float* row(int token) const { return projections + static_cast<int64_t>(token) * token_stride; }
    INLINE float4 projected(int token, int slot) const {
        return reinterpret_cast<const float4*>(row(token))[32 * slot + lane_index()];
    }
    INLINE float4* remembered(int sequence, int position, int slot) const {
        return history + ((sequence * kTaps + (position & kTaps - 1)) * slots() + slot) * 32;
    }

    // A warp keeps a token's slot for the next chunk.
    INLINE void remember(int token, Place place, int slot) const {
        remembered(place.sequence, place.position, slot)[lane_index()] = projected(token, slot);
    }

    // A warp convolves a slot of a token, before which the chunk has `earlier` more of its sequence. That gives a
    // query or a key in 32 float4, or 64 Updates.
    INLINE void mix(int token, Place place, int earlier, int slot, float4* out) const {
        float4 seen[kTaps];
        UNROLL for (int age = 0; age < kTaps; ++age) {
            seen[age] = {};
            if (age <= earlier) seen[age] = projected(token - age, slot);
            else if (age <= place.position)
                seen[age] = remembered(place.sequence, place.position - age, slot)[lane_index()];
        }
        const auto channel = [&](int i, float float4::* member) {
            const float4 tap = __ldg(taps + kHeadSize * slot + 4 * lane_index() + i);
            return silu(tap.x * seen[3].*member + tap.y * seen[2].*member + tap.z * seen[1].*member +
                        tap.w * seen[0].*member);
        };
        const float4 mixed = {channel(0, &float4::x), channel(1, &float4::y), channel(2, &float4::z),
                              channel(3, &float4::w)};

        const int head = slot - 2 * key_heads;
        if (head < 0) {
            const float scale =
                rsqrtf((sum_lanes<32>(squares(mixed)) + norm.epsilon) * (slot < key_heads ? kHeadSize : 1));
            out[lane_index()] = mixed * scale;
        } else {
            const float strength = sigmoid(row(token)[strengths_at + head]), raw = row(token)[decays_at + head];
            const float softplus = fmaxf(raw, 0.0f) + log1pf(power_of_two(-kLog2E * fabsf(raw)));
            const float decay = power_of_two(kLog2E * __ldg(decay_rates + head) * softplus);
            out[2 * lane_index()] = {mixed.x * strength, mixed.y * strength, decay, decay * strength};
            out[2 * lane_index() + 1] = {mixed.z * strength, mixed.w * strength, decay, decay * strength};
        }
    }

    // A warp normalises and gates a head's result, into the output.
    INLINE void finish(int token, int head, const float4* result) const {
        const float4 own = result[lane_index()], gate = projected(token, slots() + head);
        const float4 weight = __ldg(reinterpret_cast<const float4*>(norm.weight) + lane_index());
        store_activations(output + static_cast<int64_t>(token) * output_stride, kHeadSize * head + 4 * lane_index(),
                          own * weight * float4{silu(gate.x), silu(gate.y), silu(gate.z), silu(gate.w)},
                          norm.scale(sum_lanes<32>(squares(own))));
    }
};

// Two columns of a head's state, in the registers of eight lanes. No column depends on another.
struct Columns {
    static constexpr int kLanes = 8, kFours = kHeadSize / 4 / kLanes;
    float4 values[2][kFours];
    float4* home;

    // The columns `2 × pair` and the next, as they are before the token at `place`.
    INLINE Columns(const Net& net, Place place, int head, int pair) {
        const int64_t column = static_cast<int64_t>(place.sequence * net.value_heads + head) * kHeadSize + 2 * pair;
        home = net.states + column * (kHeadSize / 4) + threadIdx.x % kLanes;
        UNROLL for (int i = 0; i < 2 * kFours; ++i) {
            values[i / kFours][i % kFours] = place.position ? home[kLanes * i] : float4{};
        }
    }

    INLINE void store() const {
        UNROLL for (int i = 0; i < 2 * kFours; ++i)
            home[kLanes * i] = values[i / kFours][i % kFours];
    }

    static INLINE int lane() { return threadIdx.x % kLanes; }

    // Takes in a token, and gives this lane's terms of its result in both columns.
    INLINE float2 advance(const float4* query, const float4* key, Update update) {
        const float2 recalled = add_up(times(key));
        const float changes[2] = {update.value.x - update.forgetting * recalled.x,
                                  update.value.y - update.forgetting * recalled.y};
        UNROLL for (int i = 0; i < kFours; ++i) {
            UNROLL for (int column = 0; column < 2; ++column) {
                // The decay needs no sum, so it is done while the lanes add up.
                const float4 kept = values[column][i] * update.decay, k = key[kLanes * i + lane()];
                const float change = changes[column];
                values[column][i] = {fmaf(k.x, change, kept.x), fmaf(k.y, change, kept.y), fmaf(k.z, change, kept.z),
                                     fmaf(k.w, change, kept.w)};
            }
        }
        return times(query);
    }

    INLINE float2 times(const float4* vector) const {
        float sums[2][2] = {};  // Two chains for each column, so that neither waits for its last step.
        UNROLL for (int i = 0; i < kFours; ++i) {
            UNROLL for (int column = 0; column < 2; ++column) {
                const float4 a = vector[kLanes * i + lane()], b = values[column][i];
                float& sum = sums[column][i % 2];
                sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
            }
        }
        return {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
    }

    static INLINE float2 add_up(float2 terms) { return {sum_lanes<kLanes>(terms.x), sum_lanes<kLanes>(terms.y)}; }

    // For as many tokens as lanes, with far fewer shuffles: each lane gets the sums of one.
    static INLINE float2 add_up_each(float2 (&terms)[kLanes]) {
        UNROLL for (int gap = kLanes / 2; gap > 0; gap /= 2) {
            UNROLL for (int i = 0; i < gap; ++i) {
                terms[i] = {trade(terms[i].x, terms[i + gap].x, gap), trade(terms[i].y, terms[i + gap].y, gap)};
            }
        }
        return terms[0];
    }
};
