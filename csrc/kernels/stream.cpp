#include "kernels/stream.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace stateless::kernels {
namespace {

// The address may lie beyond the buffer, where a prefetch is harmless but a pointer is not valid.
void prefetch(const std::byte* position) {
  constexpr uintptr_t kAhead = 2048;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(position) + kAhead));
}

}  // namespace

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

void relay(std::byte* out, const std::byte* inbox, std::byte* outbox, const std::byte* in,
           size_t bytes) {
  typedef char Chunk __attribute__((vector_size(16), aligned(1), may_alias));
  constexpr size_t kChunks = 4, kRun = kChunks * sizeof(Chunk);
  size_t done = 0;
  for (; bytes - done >= kRun; done += kRun) {
    prefetch(in + done);
    prefetch(out + done);
    Chunk arriving[kChunks], leaving[kChunks];
    for (size_t i = 0; i < kChunks; ++i) {
      arriving[i] = reinterpret_cast<const Chunk*>(inbox + done)[i];
      leaving[i] = reinterpret_cast<const Chunk*>(in + done)[i];
    }
    for (size_t i = 0; i < kChunks; ++i) reinterpret_cast<Chunk*>(out + done)[i] = arriving[i];
    for (size_t i = 0; i < kChunks; ++i) reinterpret_cast<Chunk*>(outbox + done)[i] = leaving[i];
  }
  if (done == bytes) return;
  std::memcpy(out + done, inbox + done, bytes - done);
  std::memcpy(outbox + done, in + done, bytes - done);
}

}  // namespace stateless::kernels
