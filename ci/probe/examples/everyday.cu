// A tour of ordinary CUDA, to hold the simulator to what nvcc emits for anyone's kernel. Each thread leaves one row of
// integers and one of floats, which everyday.toml compares with a real card's.
#include <assert.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <stdio.h>

namespace cg = cooperative_groups;

__constant__ int primes[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__device__ float weights[4] = {0.5f, -1.25f, 2.0f};
__device__ const float* last_weights = weights + 2;
__managed__ int least_scale = 1;

struct Span {
    short start;
    double length;
    char tag[5];
};

__device__ __noinline__ Span stretch(Span span, int by) {
    span.length *= by;
    span.tag[by % 5] += span.start;
    return span;
}

__device__ __noinline__ unsigned ladder(unsigned n) { return n < 2 ? n : ladder(n / 3) * 3 + n; }

__device__ __noinline__ unsigned twice(unsigned n) { return 2 * n; }
__device__ __noinline__ unsigned square(unsigned n) { return n * n; }

__device__ unsigned choose(unsigned n) {
    switch (n % 9) {
        case 0: return n >> 3;
        case 1: return n * 77;
        case 2: return __brev(n);
        case 3: return __popc(n);
        case 4: return __clz(n);
        case 5: return __ffs(n);
        case 6: return __funnelshift_l(n, ~n, n);
        case 7: return __byte_perm(n, ~n, n >> 7);
        default: return 1;
    }
}

__global__ void everyday(int scale, uint32_t* integers, float* floats) {
    __shared__ unsigned histogram[16];
    extern __shared__ float staged[];
    const unsigned id = blockIdx.x * blockDim.x + threadIdx.x, a = id * 2654435761u + scale, b = a * a >> 5 | 1;
    const float x = (int)a * 1e-9f, y = b * 1e-8f + 0.1f;
    const int64_t wide = (int64_t)a << 29 ^ b;
    uint32_t* n = integers + 24 * id;
    float* f = floats + 24 * id;
    assert(scale >= least_scale);
    if (scale > 1000) printf("%d\n", scale);

    if (threadIdx.x < 16) histogram[threadIdx.x] = 0;
    staged[threadIdx.x] = x;
    __syncthreads();
    atomicAdd(&histogram[a % 16], 1);
    *n++ = __syncthreads_count(a & 64);
    *n++ = histogram[b % 16];

    unsigned sorted[7];
    for (int i = 0; i < 7; ++i) {
        int j = i;
        const unsigned next = a * primes[i] % 1000;
        for (; j > 0 && sorted[j - 1] > next; --j) sorted[j] = sorted[j - 1];
        sorted[j] = next;
    }
    const Span span = stretch({(short)a, 1.5, {1, 2, 3, 4, 5}}, b % 11);
    unsigned (*const function)(unsigned) = a & 256 ? twice : square;
    const auto tile = cg::tiled_partition<8>(cg::this_thread_block());
    *n++ = sorted[b % 7];
    *n++ = span.tag[a % 5] + (int)span.length;
    *n++ = ladder(a % 5000);
    *n++ = function(b);
    *n++ = choose(a);
    *n++ = a / b + (int)a % (int)b + a / 7 + (int)a / -13;
    *n++ = wide / b + wide % 1000003 + __umul64hi(wide, ~wide);
    *n++ = __mulhi(a, b) + __mul24(a, b) + __sad(a, b, 3) + __hadd((int)a, (int)b);
    *n++ = __vsubss4(a, b) ^ __vcmpgtu4(a, b) ^ __vabsdiffs2(a, b) ^ __vadd4(a, b) ^ __vsadu4(a, b);
    *n++ = min((short)a, (short)b) + abs((int8_t)a) * (uint8_t)b;
    *n++ = __ballot_sync(~0u, a & 512) + __shfl_up_sync(~0u, a, 3, 16) + __shfl_xor_sync(~0u, wide, 5);
    *n++ = cg::reduce(tile, a, cg::plus<unsigned>()) + tile.any(a % 9 == 0);
    *n++ = __float2int_rd(x * 64) + __float2uint_rz(y) + lroundf(x * 8) + (int)((long long)(x * 1024.0) >> 3);
    *n++ = __half_as_ushort(__float2half(x)) | __bfloat16_as_ushort(__float2bfloat16(x)) << 16;
    *n++ = isnan(sqrtf(x)) + 2 * signbit(x) + 4 * isinf(1 / floorf(y));
    *n++ = (unsigned __int128)wide * wide >> 70;
    *n++ = __fns(a, 3, 2);

    const __half2 pair = __floats2half2_rn(x, b * 1e-8f);
    *f++ = staged[(threadIdx.x + 17) % blockDim.x] * weights[a % 4] + *last_weights;
    *f++ = expf(x);
    *f++ = logf(y);
    *f++ = sinf(x * 1048576.0f) + cosf(x);
    *f++ = tanhf(x) + erff(x);
    *f++ = powf(y, x) / (1 + powf(y, x));
    *f++ = atan2f(x, y) + cbrtf(x);
    *f++ = rsqrtf(y) + fmodf(x, 0.25f);
    *f++ = __expf(x) + __logf(y) + __fdividef(x, 3.0f) + __saturatef(x);
    *f++ = exp((double)x) + log((double)y) + sin(x * 1073741824.0) + sqrt((double)y) + pow(1.5, (double)x);
    *f++ = fminf(x, y) + copysignf(y, x) + rintf(x) + ldexpf(x, -2);
    *f++ = __low2float(pair) + __high2float(pair);
    *f++ = __fmaf_rd(x, y, 1) + __fdiv_ru(x, 3) + __dadd_rz(x, y);
    *f++ = __bfloat162float(__float2bfloat16(x) * __float2bfloat16(2.0f));
}
