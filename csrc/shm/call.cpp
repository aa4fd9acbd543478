#include "shm/call.h"

namespace stateless {

const char* name_of(Operation operation) {
  constexpr const char* kNames[] = {"init", "all_reduce", "broadcast", "all_gather",
                                    "reduce_scatter"};
  return kNames[static_cast<int>(operation)];
}

const char* name_of(Dtype dtype) {
  constexpr const char* kNames[kDtypeCount] = {
      "int8",    "uint8",   "int32",   "uint32",   "int64",         "uint64",
      "float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"};
  return kNames[static_cast<int>(dtype)];
}

std::string describe(const Call& call, const Label& label) {
  constexpr const char* kOps[kReduceOpCount] = {"sum", "prod", "max", "min", "avg"};
  std::string text = name_of(call.operation);
  text += "(count=" + std::to_string(call.count) + ", dtype=";
  // The count is in elements of the type that is moved, so that type is shown too.
  if (call.labelled) text += std::string(label.data()) + " as ";
  text += name_of(call.dtype);
  if (call.operation == Operation::kAllReduce || call.operation == Operation::kReduceScatter) {
    text += std::string(", op=") + kOps[static_cast<int>(call.op)];
  }
  if (call.operation == Operation::kBroadcast) text += ", root=" + std::to_string(call.root);
  return text + ")";
}

}  // namespace stateless
