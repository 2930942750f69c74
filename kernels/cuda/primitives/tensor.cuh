// Tensor-core instructions.
#pragma once

#include "primitives/memory.cuh"

// A warp's share of 16 × 16 values. A lane holds four columns of its quad's two rows: pair 0 is the first two of the
// upper row, pair 1 the first two of the lower row, and pairs 2 and 3 are the other two of each.
struct Fragment {
    Pair pairs[4];
};

// Of 8 × 8 halves, where a lane holds the columns 2 × lane_in_quad and the next of its quad's row.
INLINE uint32_t transposed(uint32_t halves) {
#if HAS_TENSOR_CORES
    asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(halves));
    return halves;
#else
    const int from = 8 * lane_in_quad() + quad_index() / 2;
    return __byte_perm(__shfl_sync(kAllLanes, halves, from), __shfl_sync(kAllLanes, halves, from + 4),
                       quad_index() % 2 ? 0x7632 : 0x5410);
#endif
}

#if HAS_TENSOR_CORES

// sums (16 × 8) += a (16 × 16) × b (16 × 8). A lane gets columns 2 × lane_in_quad and the next, of its two rows.
INLINE void mma(float (&sums)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.pairs[0].bits), "r"(a.pairs[1].bits), "r"(a.pairs[2].bits), "r"(a.pairs[3].bits), "r"(b0), "r"(b1));
#else
    UNROLL for (int half = 0; half < 2; ++half) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(a.pairs[2 * half].bits), "r"(a.pairs[2 * half + 1].bits), "r"(half ? b1 : b0));
    }
#endif
}

// Four 8 × 8 matrices of halves from shared memory. Each lane names one row of 16 bytes.
INLINE uint4 load_matrices(const void* row) {
    uint4 b;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(b.x), "=r"(b.y), "=r"(b.z), "=r"(b.w)
                 : "r"(shared_address(row))
                 : "memory");
    return b;
}

#endif

#if HAS_WARPGROUPS

// Names 16 columns of a shared tile whose rows are 128 bytes, swizzled, in groups of eight that start at multiples
// of 1024.
INLINE uint64_t describe_tile(const void* start) {
    return uint64_t{shared_address(start) % 0x40000 / 16} | 1ull << 16 | (1024ull / 16) << 32 | 1ull << 62;
}

#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 1)
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 2), SUMS_8(i + 4), SUMS_8(i + 6)
#define OPERANDS "r"(a.pairs[0].bits), "r"(a.pairs[1].bits), "r"(a.pairs[2].bits), "r"(a.pairs[3].bits), "l"(b)

// A product may replace its sums, or find its tile turned around: with a row for each of the 16 that it sums over.
enum Manner { kPlain, kFresh, kTurned };

// Starts what `mma` does, for four warps at once and for a whole tile of columns.
INLINE void warpgroup_mma(float (&sums)[2][4], const Fragment& a, uint64_t b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7"
        "}, {%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
        : SUMS_8(0)
        : OPERANDS);
}

template <Manner How = kPlain>
INLINE void warpgroup_mma(float (&sums)[4][4], const Fragment& a, uint64_t b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
        "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;"
        : SUMS_8(0), SUMS_8(2)
        : OPERANDS, "n"(int{How != kFresh}), "n"(int{How == kTurned}));
}

template <Manner How = kPlain>
INLINE void warpgroup_mma(float (&sums)[8][4], const Fragment& a, uint64_t b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
        "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
        : SUMS_32(0)
        : OPERANDS, "n"(int{How != kFresh}), "n"(int{How == kTurned}));
}

INLINE void warpgroup_mma(float (&sums)[16][4], const Fragment& a, uint64_t b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
        : SUMS_32(0), SUMS_32(8)
        : OPERANDS);
}

INLINE void warpgroup_mma(float (&sums)[32][4], const Fragment& a, uint64_t b) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, "
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, "
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, "
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
        "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 0;"
        : SUMS_32(0), SUMS_32(8), SUMS_32(16), SUMS_32(24)
        : OPERANDS);
}

#undef SUMS_4
#undef SUMS_8
#undef SUMS_32
#undef OPERANDS

// Shows this thread's writes to shared memory to the instructions above. A barrier must follow.
INLINE void warpgroup_publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void warpgroup_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most `Pending` committed groups are unfinished.
template <int Pending>
INLINE void warpgroup_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of `value` across the calls above.
INLINE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

#endif
