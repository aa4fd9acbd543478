// The C functions for user-made reductions, and for reducing without a communicator.
#include <atomic>
#include <climits>

#include "api/group.h"

using namespace stateless;
using namespace stateless::api;

namespace {

// Shared by all communicators, so that one's reduction is unknown to the others.
ncclRedOp_t next_operator() {
  static std::atomic<uint64_t> made{0};
  return static_cast<ncclRedOp_t>(kReduceOpCount + made++ % (INT_MAX - kReduceOpCount));
}

}  // namespace

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  return with_comm(__func__, comm, [&] {
    require(op, "the place for the reduction is NULL");
    require(scalar, "the scalar is NULL");
    require(residence == ncclScalarDevice || residence == ncclScalarHostImmediate,
            "unknown scalar residence");
    const size_t bytes = size_of(checked(datatype));
    PreMulSum made{datatype, {{}, residence == ncclScalarDevice ? scalar : nullptr}};
    if (!made.factor.address) std::memcpy(made.factor.value.data(), scalar, bytes);
    do {
      *op = next_operator();
    } while (!comm->operators.emplace(*op, made).second);
    return ncclSuccess;
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return with_comm(__func__, comm, [&] {
    require(comm->operators.erase(op), "the reduction was not created with this communicator");
    return ncclSuccess;
  });
}

ncclResult_t statelessReduce(void* output, const void* const* inputs, int n, size_t count,
                             ncclDataType_t type, ncclRedOp_t op) {
  return guarded(__func__, nullptr, [&] {
    const Dtype dtype = checked(type);
    require(op >= 0 && op < kReduceOpCount, "unknown reduction");
    require(n >= 1, "there must be at least one input");
    ptrdiff_t bytes;
    require(!__builtin_mul_overflow(count, size_of(dtype), &bytes),
            "the count is larger than any buffer");
    if (count == 0) return ncclSuccess;
    require(output && inputs, "a buffer is NULL");
    std::vector<const std::byte*> sources(n);
    for (int i = 0; i < n; ++i) {
      require(inputs[i], "a buffer is NULL");
      sources[i] = static_cast<const std::byte*>(inputs[i]);
    }
    if (n == 1) {
      std::memmove(output, sources[0], bytes);
      return ncclSuccess;
    }
    static const kernels::Level level = kernels::configured_level();
    kernels::reduce(level.find(dtype, static_cast<ReduceOp>(op)), static_cast<std::byte*>(output),
                    sources.data(), n, bytes);
    return ncclSuccess;
  });
}

ncclResult_t statelessGetSimdLevel(const char** name) {
  return guarded(__func__, nullptr, [&] {
    require(name, "the place for the name is NULL");
    *name = kernels::configured_level().name;
    return ncclSuccess;
  });
}
