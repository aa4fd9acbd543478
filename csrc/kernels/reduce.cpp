#include "kernels/reduce.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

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
  std::vector<Level> levels = {{"scalar", scalar_kernel, baseline_relay},
                               {"baseline", baseline_kernel, baseline_relay}};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !has_f16c()) return levels;
  levels.push_back({"avx2", avx2_kernel, avx2_relay});
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    levels.push_back({"avx512", avx512_kernel, avx512_relay});
  }
#endif
  return levels;
}

Level choose_level(const char* cap) {
  const std::vector<Level> levels = supported_levels();
  constexpr char kSpaces[] = " \t\r\n";
  std::string name = cap ? cap : "";
  name.erase(name.find_last_not_of(kSpaces) + 1).erase(0, name.find_first_not_of(kSpaces));
  if (name.empty()) return levels.back();
  size_t place = 0;
  for (const char* known : {"scalar", "baseline", "avx2", "avx512"}) {
    if (::strcasecmp(name.c_str(), known) == 0) return levels[std::min(place, levels.size() - 1)];
    ++place;
  }
  throw std::invalid_argument(
      "STATELESS_PG_SIMD must be scalar, baseline, avx2 or avx512, or unset, not '" + name + "'");
}

Level configured_level() { return choose_level(std::getenv("STATELESS_PG_SIMD")); }

DefaultFloatMode::DefaultFloatMode() : before_(float_mode()) {
  if ((before_ & kModeBits) != kDefaultMode) set_float_mode(kDefaultMode);
}

DefaultFloatMode::~DefaultFloatMode() {
  if ((before_ & kModeBits) != kDefaultMode) set_float_mode(before_);
}

void reduce(Kernel kernel, std::byte* out, const std::byte* const* sources, int count, size_t bytes,
            std::byte* copy) {
  const DefaultFloatMode mode;
  kernel(out, copy, sources, count, bytes);
}

}  // namespace stateless::kernels
