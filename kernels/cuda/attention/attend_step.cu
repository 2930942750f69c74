// The kernels of step.cuh, for each size of head.
#include "attention/step.cuh"

KERNEL(attend_step_64, AttendStep<64>)
KERNEL(attend_step_128, AttendStep<128>)
KERNEL(attend_step_256, AttendStep<256>)
KERNEL(attend_step_512, AttendStep<512>)
KERNEL(attend_step_576, AttendStep<kLatent>)
