// What ranks must agree on in a call.
#pragma once

#include <array>
#include <cstring>
#include <optional>
#include <string>

#include "kernels/types.h"

namespace stateless {

enum class Operation : uint8_t {
  kInit,
  kAllReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kReduce,
  kAllToAll,
  kGather,
  kScatter,
  kCompare,
  kSplit,
  kSend,
  kRecv,
};

constexpr bool is_transfer(Operation operation) { return operation >= Operation::kSend; }

// Fields that an operation does not take stay zero.
struct Call {
  uint64_t count = 0;
  int32_t root = 0;  // or a transfer's peer
  Operation operation = Operation::kInit;
  Dtype dtype = Dtype::kInt8;
  ReduceOp op = ReduceOp::kSum;
  bool has_text = false;

  bool operator==(const Call& other) const { return std::memcmp(this, &other, sizeof *this) == 0; }
};
static_assert(sizeof(Call) == 16, "compared as bytes, so it must have no padding");

// A call's text is a label, which is the caller's own name for the dtype. For kCompare it is the
// description of the whole call.
constexpr size_t kLongestLabel = 31;
constexpr size_t kLongestDescription = 255;

// What a rank multiplies its input by before a sum.
struct Factor {
  std::array<std::byte, 8> value;
  const void* address;  // if set, the value is read from here when the call begins
};

// A call, and what only this rank knows about it.
struct Request {
  Call call;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::string text;
  std::optional<Factor> factor;
};

const char* name_of(Dtype dtype);

// For example "all_reduce(count=4, dtype=float16, op=sum)".
std::string describe(const Call& call, const char* text);

}  // namespace stateless
