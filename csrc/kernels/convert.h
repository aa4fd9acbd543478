// The first and last step of a float reduction by themselves, for one that is made in stages.
#pragma once

#include "kernels/types.h"

namespace stateless::kernels {

// Converts floats to the type that they are reduced in, and scales them by 1 / `divisor`.
void widen(Dtype dtype, std::byte* out, const std::byte* in, size_t count, int divisor);
// Rounds float32 to `dtype`, which is a narrow float.
void narrow(Dtype dtype, std::byte* out, const std::byte* in, size_t count);

}  // namespace stateless::kernels
