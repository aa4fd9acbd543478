#include "shm/call.h"

namespace stateless {
namespace {

struct Form {
  const char* name;
  bool has_op;
  const char* rank_field;  // what Call::root stands for, if anything
};

constexpr Form kForms[] = {
    {"init", false, nullptr},       {"all_reduce", true, nullptr},     {"broadcast", false, "root"},
    {"all_gather", false, nullptr}, {"reduce_scatter", true, nullptr}, {"reduce", true, "root"},
    {"all_to_all", false, nullptr}, {"gather", false, "root"},         {"scatter", false, "root"},
    {"compare", false, nullptr},    {"split", false, nullptr},         {"send", false, "peer"},
    {"recv", false, "peer"}};
static_assert(std::size(kForms) == static_cast<size_t>(Operation::kRecv) + 1);

}  // namespace

const char* name_of(Dtype dtype) {
  constexpr const char* kNames[kDtypeCount] = {
      "int8",    "uint8",   "int32",   "uint32",   "int64",         "uint64",
      "float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"};
  return kNames[static_cast<int>(dtype)];
}

std::string describe(const Call& call, const char* text) {
  constexpr const char* kOps[kReduceOpCount] = {"sum", "prod", "max", "min", "avg"};
  if (call.operation == Operation::kCompare) return text;
  const Form& form = kForms[static_cast<int>(call.operation)];
  std::string shown = form.name;
  if (call.operation == Operation::kSplit) return shown + "()";
  shown += "(count=" + std::to_string(call.count) + ", dtype=";
  // The count is in elements of the type that is moved, so that type is shown too.
  if (call.has_text) shown += std::string(text) + " as ";
  shown += name_of(call.dtype);
  if (form.has_op) shown += std::string(", op=") + kOps[static_cast<int>(call.op)];
  if (form.rank_field) {
    shown += std::string(", ") + form.rank_field + "=" + std::to_string(call.root);
  }
  return shown + ")";
}

}  // namespace stateless
