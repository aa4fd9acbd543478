// Element types and reductions, numbered as in NCCL.
#pragma once

#include <cstddef>
#include <cstdint>

namespace stateless {

enum class Dtype : uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
  kFloat8E4m3,
  kFloat8E5m2,
};
constexpr int kDtypeCount = 12;

enum class ReduceOp : uint8_t { kSum, kProd, kMax, kMin, kAvg };
constexpr int kReduceOpCount = 5;

constexpr size_t size_of(Dtype dtype) {
  constexpr uint8_t kSizes[kDtypeCount] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes[static_cast<int>(dtype)];
}

// These are computed in float32.
constexpr bool is_narrow_float(Dtype dtype) {
  return dtype >= Dtype::kFloat16 && size_of(dtype) < 4;
}

}  // namespace stateless
