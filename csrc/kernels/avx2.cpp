#define STATELESS_VECTOR_BYTES 32
#include "kernels/loops.h"
#include "kernels/relay.h"

namespace stateless::kernels {

Kernel avx2_kernel(Dtype dtype, ReduceOp op) { return find_kernel(dtype, op); }
Relay avx2_relay(bool streams) { return find_relay(streams); }

}  // namespace stateless::kernels
