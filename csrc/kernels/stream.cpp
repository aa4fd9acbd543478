#include "kernels/stream.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace stateless::kernels {

void stream_copy(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#if defined(__x86_64__)  // Arm cores notice runs of whole-line stores by themselves
  constexpr size_t kCacheLine = 64;
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  std::memcpy(to, from, done);
  for (; bytes - done >= kCacheLine; done += kCacheLine) {
    const auto* source = reinterpret_cast<const __m128i*>(from + done);
    auto* target = reinterpret_cast<__m128i*>(to + done);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
  }
  _mm_sfence();  // streaming stores are not ordered by the caller's later releases
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace stateless::kernels
