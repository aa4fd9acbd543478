// What ranks must agree on in a collective call.
#pragma once

#include <array>
#include <cstring>
#include <string>

#include "kernels/types.h"

namespace stateless {

enum class Operation : uint8_t { kInit, kAllReduce, kBroadcast, kAllGather, kReduceScatter };

// Fields that an operation does not take stay zero.
struct Call {
  uint64_t count = 0;
  int32_t root = 0;
  Operation operation = Operation::kInit;
  Dtype dtype = Dtype::kInt8;
  ReduceOp op = ReduceOp::kSum;
  bool labelled = false;

  bool operator==(const Call& other) const { return std::memcmp(this, &other, sizeof *this) == 0; }
};
static_assert(sizeof(Call) == 16, "compared as bytes, so it must have no padding");

// The caller's own name for a dtype, padded with NULs.
using Label = std::array<char, 32>;

const char* name_of(Operation operation);
const char* name_of(Dtype dtype);

// For example "all_reduce(count=4, dtype=float16, op=sum)".
std::string describe(const Call& call, const Label& label);

}  // namespace stateless
