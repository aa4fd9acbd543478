#define STATELESS_VECTOR_BYTES 64
#include "kernels/loops.h"

namespace stateless::kernels {

Kernel avx512_kernel(Dtype dtype, ReduceOp op) { return find_kernel(dtype, op); }

}  // namespace stateless::kernels
