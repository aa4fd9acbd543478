// The loop of a Relay, for any vector width. The rules at the top of formats.h apply.
#pragma once

#include "kernels/formats.h"
#include "kernels/levels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace stateless::kernels {
namespace {

// Around the cache where the CPU can. Arm cores notice runs of whole-line stores by themselves.
inline void write_streaming(std::byte* aligned, Words value) {
#if STATELESS_VECTOR_BYTES == 64
  _mm512_stream_si512(reinterpret_cast<__m512i*>(aligned), bits_as<__m512i>(value));
#elif STATELESS_VECTOR_BYTES == 32
  _mm256_stream_si256(reinterpret_cast<__m256i*>(aligned), bits_as<__m256i>(value));
#elif defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(aligned), bits_as<__m128i>(value));
#else
  write(aligned, value);
#endif
}

// The address may lie beyond the buffer, where a prefetch is harmless but a pointer is not valid.
inline void prefetch_ahead(const std::byte* position) {
  constexpr uintptr_t kAhead = 2048;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(position) + kAhead));
}

template <bool kStreams>
void relay_all(std::byte* out, const std::byte* inbox, std::byte* outbox, const std::byte* in,
               size_t bytes) {
  constexpr size_t kRun = 64, kParts = kRun / sizeof(Words);
  const auto plainly = [&](size_t from, size_t to) {
    if (from == to) return;
    __builtin_memcpy(out + from, inbox + from, to - from);
    __builtin_memcpy(outbox + from, in + from, to - from);
  };
  size_t done = kStreams ? -reinterpret_cast<uintptr_t>(out) % kRun : 0;
  if (done > bytes) done = bytes;
  plainly(0, done);
  for (; bytes - done >= kRun; done += kRun) {
    prefetch_ahead(in + done);
    if (!kStreams) prefetch_ahead(out + done);
    Words arriving[kParts], leaving[kParts];
    for (size_t i = 0; i < kParts; ++i) {
      arriving[i] = read<Words>(inbox + done + i * sizeof(Words));
      leaving[i] = read<Words>(in + done + i * sizeof(Words));
    }
    for (size_t i = 0; i < kParts; ++i) {
      std::byte* to = out + done + i * sizeof(Words);
      kStreams ? write_streaming(to, arriving[i]) : write(to, arriving[i]);
    }
    for (size_t i = 0; i < kParts; ++i) write(outbox + done + i * sizeof(Words), leaving[i]);
  }
#if defined(__x86_64__)
  if (kStreams) _mm_sfence();  // streaming stores are not ordered by the caller's later releases
#endif
  plainly(done, bytes);
}

inline Relay find_relay(bool streams) { return streams ? relay_all<true> : relay_all<false>; }

}  // namespace
}  // namespace stateless::kernels
