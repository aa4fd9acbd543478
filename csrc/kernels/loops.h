// The reduction loop, for every format and operation. The rules at the top of formats.h apply.
#pragma once

#include "kernels/formats.h"
#include "kernels/levels.h"

namespace stateless::kernels {
namespace {

template <ReduceOp kOp, class Value>
inline Value combine(Value total, Value next) {
  // A NaN in `total` fails both comparisons and stays; one in `next` is taken.
  if constexpr (kOp == ReduceOp::kMax) {
    const Value larger = next > total ? next : total;
    return next != next ? next : larger;
  } else if constexpr (kOp == ReduceOp::kMin) {
    const Value smaller = next < total ? next : total;
    return next != next ? next : smaller;
  } else if constexpr (kOp == ReduceOp::kProd) {
    return static_cast<Value>(total * next);
  } else {
    return static_cast<Value>(total + next);
  }
}

// Reduces kGroups adjacent units of Format::kBytes at `offset`, entirely in registers. A partial
// unit has only `valid` bytes, and goes through a padded copy.
template <class Format, ReduceOp kOp, int kGroups, bool kPartial = false>
[[gnu::always_inline]] inline void reduce_block(std::byte* out, std::byte* copy,
                                                const std::byte* const* sources, int count,
                                                size_t offset, typename Format::Element scale,
                                                size_t valid = 0) {
  using Value = typename Format::Value;
  constexpr int kValues = kGroups * Format::kParts;
  [[maybe_unused]] std::byte padded[Format::kBytes] = {};

  const auto load = [&](const std::byte* from, Value* values) __attribute__((always_inline)) {
    if constexpr (kPartial) from = static_cast<std::byte*>(__builtin_memcpy(padded, from, valid));
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) {
      Format::load(from + g * Format::kBytes, values + g * Format::kParts);
    }
    if constexpr (kOp == ReduceOp::kAvg) {
#pragma GCC unroll 4
      for (int v = 0; v < kValues; ++v) values[v] *= scale;
    }
  };

  Value totals[kValues];
  load(sources[0] + offset, totals);
  for (int source = 1; source < count; ++source) {
    Value next[kValues];
    load(sources[source] + offset, next);
#pragma GCC unroll 4
    for (int v = 0; v < kValues; ++v) totals[v] = combine<kOp>(totals[v], next[v]);
  }

  using Element = typename Format::Element;
  if constexpr (std::is_floating_point_v<Element>) standardize_nans<Element, kValues>(totals);
  const auto store = [&](std::byte* to) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int g = 0; g < kGroups; ++g) {
      Format::store(kPartial ? padded : to + g * Format::kBytes, totals + g * Format::kParts);
    }
    if constexpr (kPartial) __builtin_memcpy(to, padded, valid);
  };
  store(out + offset);
  if (copy) store(copy + offset);
}

template <class Format, ReduceOp kOp>
void reduce_all(std::byte* out, std::byte* copy, const std::byte* const* sources, int count,
                size_t bytes) {
  using Element = typename Format::Element;
  constexpr size_t kUnit = Format::kBytes;
  constexpr int kGroups = 4 / Format::kParts;  // four independent chains hide the adder's latency
  Element scale = 1;
  if constexpr (kOp == ReduceOp::kAvg) scale /= static_cast<Element>(count);

  size_t done = 0;
  if (count == 2) {
    // A local copy stays in registers; a store to `out` might have changed the caller's array.
    const std::byte* const pair[] = {sources[0], sources[1]};
    for (; bytes - done >= kGroups * kUnit; done += kGroups * kUnit) {
      reduce_block<Format, kOp, kGroups>(out, copy, pair, 2, done, scale);
    }
  }
  for (; bytes - done >= kGroups * kUnit; done += kGroups * kUnit) {
    reduce_block<Format, kOp, kGroups>(out, copy, sources, count, done, scale);
  }
  for (; bytes - done >= kUnit; done += kUnit) {
    reduce_block<Format, kOp, 1>(out, copy, sources, count, done, scale);
  }
  if (done < bytes)
    reduce_block<Format, kOp, 1, true>(out, copy, sources, count, done, scale, bytes - done);
}

// A wrapping sum, then division toward zero.
template <class T>
void average_integers(std::byte* out, std::byte* copy, const std::byte* const* sources, int count,
                      size_t bytes) {
  using Wide = decltype(T{} + 0);  // `count` may not fit in eight bits
  reduce_all<Native<std::make_unsigned_t<T>>, ReduceOp::kSum>(out, nullptr, sources, count, bytes);
  for (size_t at = 0; at < bytes; at += sizeof(T)) {
    write(out + at, static_cast<T>(read<T>(out + at) / static_cast<Wide>(count)));
  }
  if (copy && bytes != 0) __builtin_memcpy(copy, out, bytes);
}

template <class T>
Kernel integer_kernel(ReduceOp op) {
  using Wrapping = Native<std::make_unsigned_t<T>>;  // the same bits, without undefined overflow
  constexpr Kernel kByOp[kReduceOpCount] = {
      reduce_all<Wrapping, ReduceOp::kSum>, reduce_all<Wrapping, ReduceOp::kProd>,
      reduce_all<Native<T>, ReduceOp::kMax>, reduce_all<Native<T>, ReduceOp::kMin>,
      average_integers<T>};
  return kByOp[static_cast<int>(op)];
}

template <class Format>
Kernel float_kernel(ReduceOp op) {
  constexpr Kernel kByOp[kReduceOpCount] = {
      reduce_all<Format, ReduceOp::kSum>, reduce_all<Format, ReduceOp::kProd>,
      reduce_all<Format, ReduceOp::kMax>, reduce_all<Format, ReduceOp::kMin>,
      reduce_all<Format, ReduceOp::kAvg>};
  return kByOp[static_cast<int>(op)];
}

inline Kernel find_kernel(Dtype dtype, ReduceOp op) {
  static constexpr Kernel (*kByDtype[kDtypeCount])(ReduceOp) = {
      integer_kernel<int8_t>,   integer_kernel<uint8_t>,     integer_kernel<int32_t>,
      integer_kernel<uint32_t>, integer_kernel<int64_t>,     integer_kernel<uint64_t>,
      float_kernel<Float16>,    float_kernel<Native<float>>, float_kernel<Native<double>>,
      float_kernel<Bfloat16>,   float_kernel<Float8E4m3>,    float_kernel<Float8E5m2>};
  return kByDtype[static_cast<int>(dtype)](op);
}

}  // namespace
}  // namespace stateless::kernels
