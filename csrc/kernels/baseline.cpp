#define STATELESS_VECTOR_BYTES 16
#include "kernels/loops.h"

namespace stateless::kernels {

Kernel baseline_kernel(Dtype dtype, ReduceOp op) { return find_kernel(dtype, op); }

}  // namespace stateless::kernels
