// The kernels of Q6_K, whose layout is in a header because every chain of matvecs takes it too.
#include "formats/q6_k.cuh"
#include "weights/kernels.cuh"

FORMAT_KERNELS(Q6_K)
