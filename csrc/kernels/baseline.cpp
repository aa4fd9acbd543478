#define STATELESS_VECTOR_BYTES 16
#include "kernels/loops.h"
#include "kernels/relay.h"

namespace stateless::kernels {

Kernel baseline_kernel(Dtype dtype, ReduceOp op) { return find_kernel(dtype, op); }
Relay baseline_relay(bool streams) { return find_relay(streams); }

}  // namespace stateless::kernels
