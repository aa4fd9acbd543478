#define STATELESS_VECTOR_BYTES 0
#include "kernels/loops.h"

namespace stateless::kernels {

Kernel scalar_kernel(Dtype dtype, ReduceOp op) { return find_kernel(dtype, op); }

}  // namespace stateless::kernels
