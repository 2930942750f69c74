// What every kernel module starts from.
#pragma once

#include <stdint.h>

#define INLINE __device__ __forceinline__
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// What the architecture offers. Only primitives/ turns these into instructions.
#define HAS_TENSOR_CORES (__CUDA_ARCH__ >= 750)
#define HAS_ASYNC_COPY (__CUDA_ARCH__ >= 800)
#define HAS_OVERLAP (__CUDA_ARCH__ >= 900)
#define HAS_CHAINS (HAS_OVERLAP && SHARED_LIMIT > 200 * 1024)
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUPS 1
#else
#define HAS_WARPGROUPS 0
#endif

// Lets a kernel index its arguments without copying them.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

// Defines the kernel `name`, which runs `Work::run(Work::Arguments)`, and the constant that tells the host and the
// audit how it is launched. `Work` derives from Shape.
#define KERNEL(name, ...)                                                                                        \
    extern "C" {                                                                                                 \
    __device__ uint32_t name##_shape[5] = {__VA_ARGS__::kThreads, __VA_ARGS__::kSharedBytes, __VA_ARGS__::kRows, \
                                           __VA_ARGS__::kTokens, HAS_OVERLAP};                                   \
    __global__ void __launch_bounds__(__VA_ARGS__::kThreads, __VA_ARGS__::kBlocksPerSm)                          \
        name(const IN_PLACE __VA_ARGS__::Arguments arguments) {                                                  \
        __VA_ARGS__::run(arguments);                                                                             \
    }                                                                                                            \
    }

// A number that the host looks up by name.
#define CONSTANT(name, ...)                            \
    extern "C" {                                       \
    __device__ uint32_t name##_constant = __VA_ARGS__; \
    }

// Defaults, for a kernel to override.
struct Shape {
    static constexpr int kThreads = 256;
    static constexpr int kBlocksPerSm = 1;        // Registers are capped so that this many blocks fit.
    static constexpr int kSharedBytes = 0;        // Dynamic, at most.
    static constexpr int kRows = 0, kTokens = 0;  // What one block covers.
};

template <class T>
INLINE T* dynamic_shared() {
    extern __shared__ __align__(128) uint4 shared_memory[];
    return reinterpret_cast<T*>(shared_memory);
}

__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }
__host__ __device__ constexpr int larger(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(uint32_t a, uint32_t b) { return (a + b - 1) / b; }
INLINE float minus_infinity() { return __int_as_float(0xff800000); }

// Divides without a division, where the product of both numbers is below 2^31.
struct SmallDivisor {
    uint32_t divisor, inverse;

    SmallDivisor() = default;
    INLINE explicit SmallDivisor(uint32_t by) : divisor(by), inverse((1u << 31) / by + 1) {}
    INLINE uint32_t quotient(uint32_t n) const { return __umulhi(2 * n, inverse); }
    INLINE uint32_t remainder(uint32_t n) const { return n - quotient(n) * divisor; }
};

// In place of an index. It is far from any, so that using it by mistake faults.
constexpr int kAbsent = INT32_MIN;

// Where a token of the chunk belongs.
struct Place {
    int sequence, position;
};
