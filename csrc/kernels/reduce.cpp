#include "kernels/reduce.h"

#include <strings.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#endif

namespace stateless::kernels {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kDefaultMode = 0x1f80;
constexpr uint64_t kModeBits = 0xffc0;  // the rest of MXCSR only records past exceptions
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }

bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#else
constexpr uint64_t kDefaultMode = 0;
constexpr uint64_t kModeBits = ~uint64_t{0};
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

}  // namespace

std::vector<Level> supported_levels() {
  std::vector<Level> levels = {{"scalar", scalar_kernel}, {"baseline", baseline_kernel}};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !has_f16c()) return levels;
  levels.push_back({"avx2", avx2_kernel});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back({"avx512", avx512_kernel});
  }
#endif
  return levels;
}

Level choose_level(const char* cap) {
  const std::vector<Level> levels = supported_levels();
  for (const Level& level : levels) {
    if (cap && ::strcasecmp(cap, level.name) == 0) return level;
  }
  return levels.back();
}

void reduce(Kernel kernel, std::byte* out, const std::byte* const* sources, int count, size_t bytes,
            std::byte* copy) {
  const uint64_t mode = float_mode();
  const bool unusual = (mode & kModeBits) != kDefaultMode;
  if (unusual) set_float_mode(kDefaultMode);
  kernel(out, copy, sources, count, bytes);
  if (unusual) set_float_mode(mode);
}

}  // namespace stateless::kernels
