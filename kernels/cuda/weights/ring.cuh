// A ring of shared memory through which one thread streams weights to a block's other warps, a chunk of items a slot.
//
// Weights depend on nothing, so the stream goes on while the workers wait for their input. Only a few chunks are on
// their way at a time: more would not come faster, and would delay every other load.
#pragma once

#include "primitives/bulk.cuh"

struct Ring {
    static constexpr int kWorkers = 16, kSlotBytes = 14080, kChunksOnTheirWay = 2;

    // Chunk `n` has the signals `n % kSignals`. A worker's items are at most six chunks apart, so with at most
    // `kSignals - 6` slots it cannot take an older chunk's signal for its own.
    static constexpr int kSignals = 32, kArrivals = kWorkers + 1;
    struct Signals {
        Signal landed[kSignals], used[kSignals];
    };

    __host__ __device__ static constexpr int chunk_items(int item_bytes) {
        return smaller(kWorkers, kSlotBytes / item_bytes);
    }

    Signals& signals;
    uint8_t* slots;
    SmallDivisor slot_count;
    uint32_t chunk = 0;  // The next, and its slot.
    int slot = 0;

    // A barrier must follow. A warp sets up signals one after another, even from many lanes, so all share the work.
    INLINE Ring(Signals& shared_signals, uint8_t* shared, int count)
        : signals(shared_signals), slots(shared), slot_count(count) {
        NO_UNROLL for (int i = warp_index(); lane_index() == 0 && i < kSignals; i += kWorkers + 1) {
            signals.landed[i].expect(1), signals.used[i].expect(kArrivals);
        }
    }

    static INLINE void await(const Signal (&of)[kSignals], uint32_t chunk) {
        of[chunk % kSignals].wait(chunk / kSignals % 2);
    }

    INLINE void advance(int chunks) { chunk += chunks, slot = slot_count.remainder(slot + chunks); }

    // The streaming thread sends `runs` runs of `run_items` items, each of which lies in one piece at `locate(run)`.
    template <class Locate>
    INLINE void send(int runs, int run_items, int item_bytes, int per_chunk, Locate locate) {
        const uint8_t* from = nullptr;
        int run = 0, left_in_run = 0;
        NO_UNROLL for (int left = runs * run_items; left > 0; left -= per_chunk, advance(1)) {
            const int held = min(left, per_chunk);
            uint8_t* to = slots + slot * kSlotBytes;
            Signal& landed = signals.landed[chunk % kSignals];
            if (chunk >= slot_count.divisor) await(signals.used, chunk - slot_count.divisor);
            signals.used[chunk % kSignals].arrive(kArrivals - held);
            landed.announce(held * item_bytes);
            if (chunk >= kChunksOnTheirWay) await(signals.landed, chunk - kChunksOnTheirWay);
            NO_UNROLL for (int unsent = held, piece; unsent > 0; unsent -= piece, left_in_run -= piece) {
                if (left_in_run == 0) from = locate(run++), left_in_run = run_items;
                piece = min(unsent, left_in_run);
                stream_to_shared(to, from, piece * item_bytes, landed);
                from += piece * item_bytes, to += piece * item_bytes;
            }
        }
    }

    // The workers share out what one `send` brings, and call `use(item, its address)`.
    template <int ItemBytes, class Use>
    INLINE void receive(int items, Use use) {
        constexpr uint32_t kPerChunk = chunk_items(ItemBytes);
        static_assert(kPerChunk >= 3, "see kSignals");
        NO_UNROLL for (uint32_t item = warp_index(); item < items; item += kWorkers) {
            const uint32_t ahead = item / kPerChunk;
            await(signals.landed, chunk + ahead);
            use(item, slots + slot_count.remainder(slot + ahead) * kSlotBytes + item % kPerChunk * ItemBytes);
            __syncwarp();
            if (lane_index() == 0) signals.used[(chunk + ahead) % kSignals].arrive(1);
        }
        advance((items + kPerChunk - 1) / kPerChunk);
    }
};
