// One entry point for each instruction set. All give the same bits.
#pragma once

#include "kernels/types.h"

namespace stateless::kernels {

// out = ((sources[0] op sources[1]) op sources[2]) ... over `bytes` bytes of each. No pointer need
// be aligned. `out` may be one of the sources, but must not overlap them otherwise.
// Unless it is null, `copy` gets the result too, under the same rules.
using Kernel = void (*)(std::byte* out, std::byte* copy, const std::byte* const* sources, int count,
                        size_t bytes);

Kernel scalar_kernel(Dtype dtype, ReduceOp op);
Kernel baseline_kernel(Dtype dtype, ReduceOp op);  // SSE2 or NEON
Kernel avx2_kernel(Dtype dtype, ReduceOp op);
Kernel avx512_kernel(Dtype dtype, ReduceOp op);

// Copies `inbox` to `out` and `in` to `outbox` in one pass, so that the waits for both overlap.
// `outbox` may be `inbox`. One that `streams` writes `out` as stream_copy() does.
using Relay = void (*)(std::byte* out, const std::byte* inbox, std::byte* outbox,
                       const std::byte* in, size_t bytes);

Relay baseline_relay(bool streams);
Relay avx2_relay(bool streams);
Relay avx512_relay(bool streams);

}  // namespace stateless::kernels
