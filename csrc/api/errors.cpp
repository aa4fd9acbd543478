#include "api/errors.h"

#include <cstdio>
#include <system_error>

namespace stateless::api {
namespace {

thread_local ErrorText thread_error;

ncclResult_t result_for(Cause cause) {
  if (cause == Cause::kPeerLost || cause == Cause::kAborted) return ncclRemoteError;
  return cause == Cause::kSystem ? ncclSystemError : ncclInvalidUsage;
}

}  // namespace

ncclResult_t fail(ncclResult_t result, ncclComm_t comm, const char* function, const char* text) {
  std::snprintf(thread_error, sizeof thread_error, "%s%s%s", function ? function : "",
                function ? ": " : "", text);
  if (comm) std::memcpy(comm->last_error, thread_error, sizeof thread_error);
  return result;
}

ncclResult_t fail_with_exception(ncclComm_t comm, const char* function) noexcept {
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    return fail(ncclInvalidArgument, comm, function, error.what());
  } catch (const UsageError& error) {
    return fail(ncclInvalidUsage, comm, function, error.what());
  } catch (const std::system_error& error) {
    return fail(ncclSystemError, comm, function, error.what());
  } catch (const std::bad_alloc&) {
    return fail(ncclSystemError, comm, function, "out of memory");
  } catch (const std::exception& error) {
    return fail(ncclInternalError, comm, function, error.what());
  }
}

// A fault's text names no function, since it is the same whichever call meets it.
ncclResult_t fail_with_fault(ncclComm_t comm) {
  return fail(result_for(comm->fault().cause), comm, nullptr, comm->fault().text);
}

}  // namespace stateless::api

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {
      "no error",         "CUDA error",    "a system call failed",     "internal error",
      "invalid argument", "invalid usage", "a peer exited or aborted", "operation in progress",
      "timed out"};
  return result >= ncclSuccess && result <= ncclTimeout ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t comm) {
  return comm ? comm->last_error : stateless::api::thread_error;
}
