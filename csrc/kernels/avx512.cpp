#define STATELESS_VECTOR_BYTES 64
#include "kernels/loops.h"
#include "kernels/relay.h"

namespace stateless::kernels {

Kernel avx512_kernel(Dtype dtype, ReduceOp op) { return find_kernel(dtype, op); }
Relay avx512_relay(bool streams) { return find_relay(streams); }

}  // namespace stateless::kernels
