#pragma once

#include <cstddef>

namespace stateless::kernels {

// An output this large will not stay in the cache.
constexpr size_t kStreamingBytes = 16 << 20;

// Like memcpy, but writes around the cache where the CPU can, which saves reading `to` first.
// That pays only for a destination too large to stay in the cache anyway.
void stream_copy(std::byte* to, const std::byte* from, size_t bytes);

}  // namespace stateless::kernels
