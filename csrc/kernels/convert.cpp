// With scalar formats a unit's parts are its elements in order, so every CPU gives the same layout.
#define STATELESS_VECTOR_BYTES 0
#include "kernels/convert.h"

#include <cstring>

#include "kernels/formats.h"
#include "kernels/reduce.h"

namespace stateless::kernels {
namespace {

// Has `convert` turn each kIn bytes into kOut. What is left over goes through a padded copy.
template <size_t kIn, size_t kOut, class Convert>
void by_units(std::byte* out, const std::byte* in, size_t in_bytes, Convert convert) {
  const size_t units = in_bytes / kIn, rest = in_bytes % kIn;
  for (size_t unit = 0; unit < units; ++unit) convert(out + unit * kOut, in + unit * kIn);
  if (rest == 0) return;
  std::byte last_in[kIn] = {}, last_out[kOut];
  std::memcpy(last_in, in + units * kIn, rest);
  convert(last_out, last_in);
  std::memcpy(out + units * kOut, last_out, rest * kOut / kIn);
}

template <class Format>
void widen_as(std::byte* out, const std::byte* in, size_t count, int divisor) {
  using Value = typename Format::Value;
  const Value scale = 1 / static_cast<Value>(divisor);
  by_units<Format::kBytes, sizeof(Value) * Format::kParts>(
      out, in, count * (Format::kBytes / Format::kParts),
      [scale](std::byte* to, const std::byte* from) {
        Value parts[Format::kParts];
        Format::load(from, parts);
        for (int i = 0; i < Format::kParts; ++i) write(to + i * sizeof(Value), parts[i] * scale);
      });
}

template <class Format>
void narrow_as(std::byte* out, const std::byte* in, size_t count) {
  by_units<sizeof(float) * Format::kParts, Format::kBytes>(
      out, in, count * sizeof(float), [](std::byte* to, const std::byte* from) {
        float parts[Format::kParts];
        for (int i = 0; i < Format::kParts; ++i) parts[i] = read<float>(from + i * sizeof(float));
        standardize_nans<float, Format::kParts>(parts);
        Format::store(to, parts);
      });
}

template <class Body>
void with_narrow_format(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat16) body(Float16{});
  if (dtype == Dtype::kBfloat16) body(Bfloat16{});
  if (dtype == Dtype::kFloat8E4m3) body(Float8E4m3{});
  if (dtype == Dtype::kFloat8E5m2) body(Float8E5m2{});
}

}  // namespace

void widen(Dtype dtype, std::byte* out, const std::byte* in, size_t count, int divisor) {
  const DefaultFloatMode mode;
  const auto as = [&](auto format) { widen_as<decltype(format)>(out, in, count, divisor); };
  if (dtype == Dtype::kFloat32) as(Native<float>{});
  if (dtype == Dtype::kFloat64) as(Native<double>{});
  with_narrow_format(dtype, as);
}

void narrow(Dtype dtype, std::byte* out, const std::byte* in, size_t count) {
  const DefaultFloatMode mode;
  with_narrow_format(dtype, [&](auto format) { narrow_as<decltype(format)>(out, in, count); });
}

}  // namespace stateless::kernels
