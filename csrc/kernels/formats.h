// How each element type is widened for arithmetic and narrowed again, written once for any vector
// width. STATELESS_VECTOR_BYTES is that width, and 0 gives plain scalars.
//
// This is compiled once for each instruction set, so it all has internal linkage and calls no
// library template: the linker could pick a shared copy that holds instructions the CPU lacks.
//
// A format turns kBytes of memory into kParts values of type Value, and back. Which lane holds
// which element is the format's own business. Every NaN is made the same quiet NaN first, since
// the payload that survives an addition depends on the CPU and on the compiler's operand order.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#if STATELESS_VECTOR_BYTES >= 32
#include <immintrin.h>
#elif STATELESS_VECTOR_BYTES > 0 && defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace stateless::kernels {
namespace {

template <class T>
struct VectorOf {
#if STATELESS_VECTOR_BYTES > 0
  typedef T Type __attribute__((vector_size(STATELESS_VECTOR_BYTES)));
#else
  using Type = T;
#endif
};
template <class T>
using Vector = typename VectorOf<T>::Type;

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Ints = Vector<int32_t>;

template <class T>
inline T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class To, class From>
inline To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

template <class T>
inline Vector<T> splat(T value) {
  return Vector<T>{} + value;
}

template <class T, int kCount>
[[gnu::always_inline]] inline void standardize_nans(Vector<T>* values) {
#if STATELESS_VECTOR_BYTES == 32
  // Without mask registers, looking for a NaN costs much less than replacing one.
  if constexpr (std::is_same_v<T, float> && kCount == 4) {
    const __m256 found = _mm256_or_ps(_mm256_cmp_ps(values[0], values[1], _CMP_UNORD_Q),
                                      _mm256_cmp_ps(values[2], values[3], _CMP_UNORD_Q));
    if (__builtin_expect(_mm256_movemask_ps(found) == 0, true)) return;
  }
#endif
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    values[i] = values[i] != values[i] ? splat(static_cast<T>(__builtin_nan(""))) : values[i];
  }
}

// A type that the CPU computes in.
template <class T>
struct Native {
  using Element = T;
  using Value = Vector<T>;
  static constexpr int kParts = 1;
  static constexpr size_t kBytes = sizeof(Value);

  static void load(const std::byte* from, Value* parts) { parts[0] = read<Value>(from); }
  static void store(std::byte* to, const Value* parts) { write(to, parts[0]); }
};

struct Widened {
  using Element = float;
  using Value = Floats;
  static constexpr size_t kBytes = sizeof(Words);
};

// Drops the low kDropped bits, rounding to nearest even.
template <int kDropped>
inline Words round_off(Words bits) {
  return (bits + ((1u << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1u)) >> kDropped;
}

// Even elements go to one part and odd ones to the other, so nothing crosses lanes.
struct Bfloat16 : Widened {
  static constexpr int kParts = 2;

  static void load(const std::byte* from, Floats* parts) {
    const auto pairs = read<Words>(from);
    parts[0] = bits_as<Floats>(pairs << 16);
    parts[1] = bits_as<Floats>(pairs & 0xffff0000u);
  }
  static void store(std::byte* to, const Floats* parts) {
    write<Words>(to, rounded(parts[0]) >> 16 | (rounded(parts[1]) & 0xffff0000u));
  }

 private:
  // Carries into the high half if that should round up.
  static Words rounded(Floats value) {
    const auto bits = bits_as<Words>(value);
    return bits + 0x7fffu + (bits >> 16 & 1u);
  }
};

// A float of 8 or 16 bits, converted in software. Without infinities, the top exponent holds
// ordinary numbers apart from one NaN, and overflow saturates.
template <int kExponentBits, int kMantissaBits, bool kHasInfinity>
struct SmallFloat : Widened {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr int kParts = 32 / kBits;

  static void load(const std::byte* from, Floats* parts) {
    const auto packed = read<Words>(from);
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) parts[i] = widen(packed >> (i * kBits));
  }
  static void store(std::byte* to, const Floats* parts) {
    Words packed{};
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) packed |= narrow(parts[i]) << (i * kBits);
    write(to, packed);
  }

 private:
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1u << (kBits - 1);
  static constexpr uint32_t kSmallestNormal = 1u << kMantissaBits;
  static constexpr uint32_t kFirstSpecial = kSign - (kHasInfinity ? kSmallestNormal : 1);
  static constexpr uint32_t kOverflow = kHasInfinity ? kFirstSpecial : kFirstSpecial - 1;
  static constexpr uint32_t kNan = kFirstSpecial | kSmallestNormal / 2;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  // The float32 whose last place is worth the smallest subnormal. Adding it makes the CPU round
  // to a multiple of that subnormal, and leaves the multiple in the low bits.
  static constexpr uint32_t kAnchor = kRebias + (uint32_t{1 + kShift} << 23);

  // Signed, because SSE2 and AVX2 have no unsigned comparison. Both sides are below 2**31.
  static auto below(Words values, uint32_t limit) {
    return bits_as<Ints>(values) < static_cast<int32_t>(limit);
  }

  static Floats widen(Words code) {
    const Words magnitude = code & (kSign - 1);
    const Floats subnormal = bits_as<Floats>(magnitude | kAnchor) - bits_as<float>(kAnchor);
    Words bits = (magnitude << kShift) + kRebias;
    bits = below(magnitude, kSmallestNormal) ? bits_as<Words>(subnormal) : bits;
    bits = below(magnitude, kFirstSpecial) ? bits : bits | 0x7f800000u;
    return bits_as<Floats>(bits | (code & kSign) << (32 - kBits));
  }

  static Words narrow(Floats value) {
    const Words magnitude = bits_as<Words>(value) & 0x7fffffffu;
    const Words subnormal =
        bits_as<Words>(bits_as<Floats>(magnitude) + bits_as<float>(kAnchor)) - kAnchor;
    Words code = round_off<kShift>(magnitude - kRebias);
    code = below(magnitude, kRebias + (1u << 23)) ? subnormal : code;
    code = below(code, kOverflow) ? code : splat(kOverflow);
    code |= (bits_as<Words>(value) >> (32 - kBits)) & kSign;
    return value != value ? splat(kNan) : code;
  }
};

using Float8E4m3 = SmallFloat<4, 3, false>;
using Float8E5m2 = SmallFloat<5, 2, true>;

#if STATELESS_VECTOR_BYTES >= 32 || (STATELESS_VECTOR_BYTES > 0 && defined(__aarch64__))
struct Float16 : Widened {
  static constexpr int kParts = 1;
  static constexpr size_t kBytes = sizeof(Floats) / 2;

  static void load(const std::byte* from, Floats* parts) { parts[0] = widen(from); }
  static void store(std::byte* to, const Floats* parts) { narrow(to, parts[0]); }

 private:
#if STATELESS_VECTOR_BYTES == 64
  // The unmasked forms set off false warnings about uninitialised values in GCC 12.
  static Floats widen(const std::byte* from) {
    return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
  }
  static void narrow(std::byte* to, Floats value) {
    write(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif STATELESS_VECTOR_BYTES == 32
  static Floats widen(const std::byte* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
  static void narrow(std::byte* to, Floats value) {
    write(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#else
  static Floats widen(const std::byte* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
  static void narrow(std::byte* to, Floats value) { write(to, vcvt_f16_f32(value)); }
#endif
};
#else
using Float16 = SmallFloat<5, 10, true>;
#endif

}  // namespace
}  // namespace stateless::kernels
