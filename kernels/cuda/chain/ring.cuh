// A ring of shared memory through which one thread streams weights and caches to a block's other warps, a chunk of
// items a slot.
//
// They depend on nothing, so the stream goes on while the workers wait for their input. Only a few chunks are on their
// way at a time: more would not come faster, and would delay every other load. When the ring is full a second thread,
// the scout, keeps memory busy by fetching the next chunks into L2.
#pragma once

#include "primitives/bulk.cuh"

struct Ring {
    static constexpr int kWorkers = 16, kSlotBytes = 18432, kChunksOnTheirWay = 2, kLead = 10;

    // Chunk `n` has the signals `n % kSignals`. A worker's items are at most `kWorkers` chunks apart, so with at most
    // `kMaxSlots` it cannot take an older chunk's signal for its own.
    static constexpr int kSignals = 32, kMaxSlots = kSignals - kWorkers, kArrivals = 32 * kWorkers + 1;
    struct Signals {
        Signal landed[kSignals], used[kSignals];
        uint32_t progress;  // Twice the chunk that the stream is at, plus one if it found the ring full.

        // Each of some threads does its share. `Signal::publish` and a barrier must follow.
        INLINE void set_up(uint32_t thread, uint32_t threads) {
            NO_UNROLL for (uint32_t i = thread; i < kSignals; i += threads)
                landed[i].expect(1), used[i].expect(kArrivals);
            if (thread == 0) progress = 0;
        }
    };

    __host__ __device__ static constexpr uint32_t chunk_items(uint32_t item_bytes) {
        return smaller(kWorkers, kSlotBytes / item_bytes);
    }

    Signals& signals;
    uint8_t* slots;
    SmallDivisor slot_count;
    uint32_t chunk = 0, slot = 0;  // The next.
    bool is_scout = false, is_leading = false;

    static INLINE void await(const Signal (&of)[kSignals], uint32_t chunk) {
        of[chunk % kSignals].wait(chunk / kSignals % 2);
    }

    static INLINE bool has_fired(const Signal (&of)[kSignals], uint32_t chunk) {
        return of[chunk % kSignals].has_fired(chunk / kSignals % 2);
    }

    INLINE void advance(uint32_t chunks) { chunk += chunks, slot = slot_count.remainder(slot + chunks); }

    // The streaming thread sends `runs` runs of `run_items` items, each of which lies in one piece at `locate(run)`.
    // The scout does the same to look ahead.
    template <class Locate>
    INLINE void send(uint32_t runs, uint32_t run_items, uint32_t item_bytes, Locate locate) {
        const uint32_t per_chunk = chunk_items(item_bytes);
        const uint8_t* from = nullptr;
        uint32_t run = 0, left_in_run = 0;
        NO_UNROLL for (uint32_t left = runs * run_items, held; left > 0; left -= held, advance(1)) {
            held = min(left, per_chunk);
            uint8_t* to = slots + slot * kSlotBytes;
            Signal& landed = signals.landed[chunk % kSignals];
            if (is_scout) {
                await_lead();
            } else {
                await_slot();
                signals.used[chunk % kSignals].arrive(kArrivals - 32 * held);
                landed.announce(held * item_bytes);
                if (chunk >= kChunksOnTheirWay) await(signals.landed, chunk - kChunksOnTheirWay);
            }
            NO_UNROLL for (uint32_t unsent = held, piece; unsent > 0; unsent -= piece, left_in_run -= piece) {
                if (left_in_run == 0) from = reinterpret_cast<const uint8_t*>(locate(run++)), left_in_run = run_items;
                piece = min(unsent, left_in_run);
                if (!is_scout) stream_to_shared(to, from, piece * item_bytes, landed);
                else if (is_leading) stream_to_cache(from, piece * item_bytes);
                from += piece * item_bytes, to += piece * item_bytes;
            }
            if (is_leading) await_memory(from - 4);
        }
    }

    INLINE void await_slot() const {
        const bool is_free = chunk < slot_count.divisor || has_fired(signals.used, chunk - slot_count.divisor);
        atomicExch(&signals.progress, 2 * chunk + !is_free);
        if (chunk >= slot_count.divisor) await(signals.used, chunk - slot_count.divisor);
    }

    // The scout takes the lead when the ring is full, and keeps it until the stream catches up.
    INLINE void await_lead() {
        for (;; __nanosleep(100)) {
            const uint32_t progress = atomicAdd(&signals.progress, 0), next = progress / 2;
            is_leading = chunk > next && (is_leading || progress % 2);
            if (chunk <= next || (is_leading && chunk <= next + kLead)) return;
        }
    }

    // The shared addresses of an item and of the signal for its landing, whose lowest bit is the parity to wait for.
    struct Spot {
        uint32_t item, signal;

        INLINE Spot of_lane(uint32_t lane) const { return {from_lane(item, lane), from_lane(signal, lane)}; }
    };

    // For what lies at `offset` in a chunk `ahead` of the next.
    INLINE Spot find(uint32_t ahead, uint32_t offset) const {
        const uint32_t own = chunk + ahead;
        return {shared_address(slots) + slot_count.remainder(slot + ahead) * kSlotBytes + offset,
                shared_address(&signals.landed[own % kSignals]) + own / kSignals % 2};
    }

    // A warp calls `use(the item's address)` once it has landed, and then frees it. Every lane arrives, since
    // compute-sanitizer does not follow one that speaks for the others.
    template <class Use>
    static INLINE void take(Spot spot, Use use) {
        Signal* const landed = at_shared_address<Signal>(spot.signal & ~1);
        landed->wait(spot.signal & 1);
        use(at_shared_address<const uint8_t>(spot.item));
        landed[kSignals].arrive(1);
    }

    // The items of one `send`, which the workers take in turn: lane `i` knows its warp's item `i`, of at most 32.
    struct Hand {
        Spot spot;
        uint32_t turns;

        // Calls `use(turn, address)`. A barrier of the workers must follow.
        template <class Use>
        INLINE void play(Use use) const {
            NO_UNROLL for (uint32_t turn = 0; turn < turns; ++turn)
                take(spot.of_lane(turn), [&](const uint8_t* item) { use(turn, item); });
        }
    };

    INLINE Hand deal(uint32_t items, uint32_t item_bytes, SmallDivisor per_chunk) {
        const uint32_t own = warp_index() + kWorkers * lane_index();
        const Spot spot = find(per_chunk.quotient(own), per_chunk.remainder(own) * item_bytes);
        advance(per_chunk.quotient(items + per_chunk.divisor - 1));
        return {spot, (items + kWorkers - 1 - warp_index()) / kWorkers};
    }
};
