// Turns exceptions and faults into NCCL's result codes. Every C function that can throw runs inside
// guarded(), so no exception gets past it.
#pragma once

#include <stdexcept>

#include "api/handle.h"

namespace stateless::api {

// Calls that are each valid but make no sense together.
struct UsageError : std::logic_error {
  using std::logic_error::logic_error;
};

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

inline Dtype checked(ncclDataType_t dtype) {
  require(dtype >= 0 && dtype < kDtypeCount, "unknown data type");
  return static_cast<Dtype>(dtype);
}

// Records the text for ncclGetLastError, and returns `result`. `comm` and `function` may be null.
ncclResult_t fail(ncclResult_t result, ncclComm_t comm, const char* function, const char* text);
// The same for the exception that is being handled.
ncclResult_t fail_with_exception(ncclComm_t comm, const char* function) noexcept;
// The same for a broken communicator.
ncclResult_t fail_with_fault(ncclComm_t comm);

template <class Body>
ncclResult_t guarded(const char* function, ncclComm_t comm, Body body) noexcept {
  try {
    return body();
  } catch (const std::exception&) {
    return fail_with_exception(comm, function);
  }
}

}  // namespace stateless::api
