#define STATELESS_VECTOR_BYTES 32
#include "kernels/loops.h"

namespace stateless::kernels {

Kernel avx2_kernel(Dtype dtype, ReduceOp op) { return find_kernel(dtype, op); }

}  // namespace stateless::kernels
