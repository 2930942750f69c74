// Converts every half, and floats on and beside every tie, to 8-bit floats, and each of those back. From sm_89 these
// are instructions, and before it the toolkit's own software, so builds for both must agree.

#include <cuda_fp8.h>

#include <cstdint>

extern "C" __global__ void minifloats(uint16_t* out) {
    const uint16_t bits = blockIdx.x * blockDim.x + threadIdx.x, other = ~bits;
    const __half2_raw halves = __halves2half2(__ushort_as_half(bits), __ushort_as_half(other));
    const float2 floats = {__uint_as_float(uint32_t{bits} << 16), __uint_as_float((uint32_t{other} << 16) - 1)};
    const __nv_fp8_interpretation_t kind = blockIdx.y ? __NV_E5M2 : __NV_E4M3;
    const __half2_raw back = __nv_cvt_fp8x2_to_halfraw2(bits, kind);

    out += 4 * (blockIdx.y << 16 | bits);
    out[0] = __nv_cvt_halfraw2_to_fp8x2(halves, __NV_SATFINITE, kind);
    out[1] = __nv_cvt_float2_to_fp8x2(floats, __NV_SATFINITE, kind);
    out[2] = back.x;
    out[3] = back.y;
}
