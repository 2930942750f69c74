// Brings a matvec's items to the `kWorkers` warps that multiply them. `locate(item)` is an item's address.
#pragma once

#include "primitives/bulk.cuh"
#include "primitives/overlap.cuh"

#if HAS_OVERLAP && SHARED_LIMIT > 200 * 1024

// The last warp streams items through a ring in shared memory. It starts before the previous kernel ends, and so
// keeps memory busy while no warp can multiply. It has only a few chunks on their way, since more would not come
// faster and would delay every other load.
template <int ItemBytes>
struct Supply {
    static constexpr int kWorkers = 15, kChunkItems = larger(1, 14000 / ItemBytes), kChunkBytes = kChunkItems * ItemBytes;

    struct Chunk {
        Signal landed, used;
    };
    Chunk* chunks;
    uint8_t* ring;
    SmallDivisor slots;

    // `shared` has room for `slot_count` chunks, and then 16 bytes for each item.
    INLINE Supply(void* shared, int slot_count, int items) : ring(static_cast<uint8_t*>(shared)), slots(slot_count) {
        chunks = reinterpret_cast<Chunk*>(ring + slot_count * kChunkBytes);
        // A warp sets up its signals one after another, even from many lanes.
        NO_UNROLL for (int i = warp_index(); lane_index() == 0 && i * kChunkItems < items; i += kWorkers + 1) {
            chunks[i].landed.expect(1);
            chunks[i].used.expect(kChunkItems);
        }
        Signal::publish();
    }

    // After a barrier. Returns whether the warp is a worker. Each `run` of items lies in one piece.
    template <class Item, class Locate>
    INLINE bool start(Item&, int items, int run, Locate locate, Turn turn, int in_flight, int lead) {
        if (warp_index() < kWorkers) return true;
        if (lane_index() > 0) return false;
        const int count = divide_up(items, kChunkItems), ring_bytes = slots.divisor * kChunkBytes;
        const uint8_t* from = nullptr;
        int to = 0, left_in_run = 0;
        NO_UNROLL for (int i = 0, item = 0; i < count; ++i) {
            if (i >= slots.divisor) chunks[i - slots.divisor].used.wait();
            if (i >= slots.divisor && i + lead >= count) release_successor();
            if (i >= in_flight) chunks[i - in_flight].landed.wait();
            const int end = min(item + kChunkItems, items);
            chunks[i].landed.announce((end - item) * ItemBytes);
            NO_UNROLL while (item < end) {
                if (left_in_run == 0) from = locate(item), left_in_run = run;
                const int piece = min(end - item, left_in_run);
                stream_to_shared(ring + to, from, piece * ItemBytes, chunks[i].landed);
                item += piece, left_in_run -= piece, from += piece * ItemBytes, to += piece * ItemBytes;
            }
            if (to == ring_bytes) to = 0;
        }
        turn.begin();
        release_successor();
        return false;
    }

    INLINE uint8_t* slot_of(uint32_t item) const {
        return ring + slots.remainder(item / kChunkItems) * kChunkBytes + item % kChunkItems * ItemBytes;
    }

    template <class Item>
    INLINE void take(Item& weights, uint32_t item) const {
        chunks[item / kChunkItems].landed.wait();
        weights.load(slot_of(item));
    }

    template <class Item, class Locate>
    INLINE void move_on(Item&, uint32_t item, int, Locate) {
        __syncwarp();
        if (lane_index() == 0) chunks[item / kChunkItems].used.arrive();
    }
};

#else

// Each warp loads its next item into registers, and asks L2 for the one after.
template <int ItemBytes>
struct Supply {
    static constexpr int kWorkers = 16, kChunkBytes = 0;

    INLINE Supply(void*, int, int) {}

    template <class Item, class Locate>
    INLINE bool start(Item& weights, int items, int, Locate locate, Turn, int, int) {
        weights.load(locate(min(warp_index(), items - 1)));
        return true;
    }

    template <class Item>
    INLINE void take(Item&, int) const {}

    template <class Item, class Locate>
    INLINE void move_on(Item& weights, int item, int items, Locate locate) {
        if (item + kWorkers >= items) return release_successor();
        weights.load(locate(item + kWorkers));
        if (item + 2 * kWorkers < items) prefetch(locate(item + 2 * kWorkers), ItemBytes);
    }
};

#endif
