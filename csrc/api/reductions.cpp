// The C functions for user-made reductions, and for reducing without a communicator.
#include <atomic>
#include <climits>

#include "api/group.h"
#include "kernels/convert.h"

using namespace stateless;
using namespace stateless::api;

namespace {

// Shared by all communicators, so that one's reduction is unknown to the others.
ncclRedOp_t next_operator() {
  static std::atomic<uint64_t> made{0};
  return static_cast<ncclRedOp_t>(kReduceOpCount + made++ % (INT_MAX - kReduceOpCount));
}

void check_buffers(const void* output, const void* input, size_t count) {
  require(count <= PTRDIFF_MAX / sizeof(double), "the count is larger than any buffer");
  require(count == 0 || (output && input), "a buffer is NULL");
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

ncclResult_t statelessWiden(void* output, const void* input, size_t count, ncclDataType_t type,
                            int divisor) {
  return guarded(__func__, nullptr, [&] {
    require(checked(type) >= Dtype::kFloat16, "the type must be a float");
    require(divisor >= 1, "the divisor must be at least 1");
    check_buffers(output, input, count);
    kernels::widen(checked(type), static_cast<std::byte*>(output),
                   static_cast<const std::byte*>(input), count, divisor);
    return ncclSuccess;
  });
}

ncclResult_t statelessNarrow(void* output, const void* input, size_t count, ncclDataType_t type) {
  return guarded(__func__, nullptr, [&] {
    require(is_narrow_float(checked(type)), "the type must be a float of 8 or 16 bits");
    check_buffers(output, input, count);
    kernels::narrow(checked(type), static_cast<std::byte*>(output),
                    static_cast<const std::byte*>(input), count);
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
