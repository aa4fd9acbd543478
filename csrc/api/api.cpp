// Translates between NCCL's C conventions and the communicator. No exception gets past this file.
#include <climits>
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <system_error>

#include "api/abi.h"
#include "communicator/communicator.h"

using namespace stateless;
using namespace std::chrono_literals;

namespace {

constexpr int kVersion = 22400;  // the first NCCL with all twelve data types
constexpr unsigned kConfigMagic = 0xcafebeef;

// How long a non-blocking communicator works before it returns ncclInProgress.
constexpr os::Duration kCallSlice = 5ms;
constexpr os::Duration kPollSlice = 45ms;

using ErrorText = char[512];
thread_local ErrorText thread_error;

}  // namespace

struct ncclComm : Communicator {
  using Communicator::Communicator;
  ErrorText last_error = {};
};

namespace {

// `function` is null for a fault, whose text is the same whichever call meets it.
ncclResult_t fail(ncclResult_t result, ncclComm_t comm, const char* function, const char* text) {
  std::snprintf(thread_error, sizeof thread_error, "%s%s%s", function ? function : "",
                function ? ": " : "", text);
  if (comm) std::memcpy(comm->last_error, thread_error, sizeof thread_error);
  return result;
}

template <class Body>
ncclResult_t guarded(const char* function, ncclComm_t comm, Body body) noexcept {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    return fail(ncclInvalidArgument, comm, function, error.what());
  } catch (const std::system_error& error) {
    return fail(ncclSystemError, comm, function, error.what());
  } catch (const std::bad_alloc&) {
    return fail(ncclSystemError, comm, function, "out of memory");
  } catch (const std::exception& error) {
    return fail(ncclInternalError, comm, function, error.what());
  }
}

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

template <class Body>
ncclResult_t with_comm(const char* function, ncclComm_t comm, Body body) noexcept {
  return guarded(function, comm, [&] {
    require(comm, "the communicator is NULL");
    require(!comm->inherited(),
            "the communicator belongs to the process that this one forked from");
    return body();
  });
}

ncclResult_t result_for(Cause cause) {
  if (cause == Cause::kPeerLost || cause == Cause::kAborted) return ncclRemoteError;
  return cause == Cause::kSystem ? ncclSystemError : ncclInvalidUsage;
}

statelessDiagnosis_t diagnosis_for(Cause cause) {
  if (cause == Cause::kPeerLost) return statelessPeerLost;
  if (cause == Cause::kMismatch) return statelessMismatch;
  return cause == Cause::kAborted ? statelessAborted : statelessNothing;
}

ncclResult_t advance(ncclComm_t comm, os::Duration limit) {
  comm->advance(limit);
  if (comm->state() == State::kIdle) return ncclSuccess;
  if (comm->state() == State::kPending) return ncclInProgress;
  return fail(result_for(comm->fault().cause), comm, nullptr, comm->fault().text);
}

bool wants_blocking(const ncclConfig_t* config) {
  if (!config) return true;
  require(config->size >= sizeof *config && config->magic == kConfigMagic,
          "the config was not set up with NCCL_CONFIG_INITIALIZER");
  const int blocking = config->blocking;
  require(blocking == 0 || blocking == 1 || blocking == INT_MIN, "blocking must be 0 or 1");
  return blocking != 0;
}

ncclResult_t init(const char* function, ncclComm_t* out, int nranks, const ncclUniqueId& bytes,
                  int rank, const ncclConfig_t* config) {
  return guarded(function, nullptr, [&] {
    require(out, "the place for the communicator is NULL");
    *out = nullptr;
    const bool blocking = wants_blocking(config);
    UniqueId id;
    std::memcpy(&id, &bytes, sizeof id);
    auto comm = std::make_unique<ncclComm>(id, rank, nranks, blocking);
    const ncclResult_t result = advance(comm.get(), kCallSlice);
    if (blocking && result != ncclSuccess) return result;
    // A non-blocking init fails by ncclCommGetAsyncError alone, however early the cause is known.
    *out = comm.release();
    return result == ncclSuccess ? ncclSuccess : ncclInProgress;
  });
}

ncclResult_t collective(const char* function, Operation operation, const void* input, void* output,
                        size_t count, ncclDataType_t dtype, ncclRedOp_t op, int root,
                        ncclComm_t comm) {
  return with_comm(function, comm, [&] {
    Call call{count, root, operation, static_cast<Dtype>(dtype), static_cast<ReduceOp>(op)};
    const bool known_dtype = dtype >= 0 && dtype < kDtypeCount;
    const bool known_op = op >= 0 && op < kReduceOpCount;
    if (!known_dtype || !known_op) comm->label_next_call("");  // a refused call uses its label up
    require(known_dtype, "unknown data type");
    require(known_op, "unknown reduction");
    comm->start(call, input, output);
    return advance(comm, kCallSlice);
  });
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, nullptr, [&] {
    require(version, "the place for the version is NULL");
    *version = kVersion;
    return ncclSuccess;
  });
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {
      "no error",         "CUDA error",    "a system call failed",     "internal error",
      "invalid argument", "invalid usage", "a peer exited or aborted", "operation in progress",
      "timed out"};
  return result >= ncclSuccess && result <= ncclTimeout ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t comm) { return comm ? comm->last_error : thread_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return guarded(__func__, nullptr, [&] {
    require(uniqueId, "the place for the id is NULL");
    const UniqueId id = UniqueId::generate();
    static_assert(sizeof id <= sizeof *uniqueId);
    *uniqueId = {};
    std::memcpy(uniqueId, &id, sizeof id);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return init(__func__, comm, nranks, commId, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return init(__func__, comm, nranks, commId, rank, config);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return with_comm(__func__, comm, [&] {
    comm->finalize();
    return advance(comm, kCallSlice);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::unique_ptr<ncclComm> owner(comm);
  return guarded(__func__, nullptr, [&] {
    if (comm && !comm->inherited()) comm->abort();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return with_comm(__func__, comm, [&] {
    require(asyncError, "the place for the result is NULL");
    *asyncError = advance(comm, kPollSlice);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return with_comm(__func__, comm, [&] {
    require(count, "the place for the count is NULL");
    *count = comm->size();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return with_comm(__func__, comm, [&] {
    require(rank, "the place for the rank is NULL");
    *rank = comm->rank();
    return ncclSuccess;
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return collective(__func__, Operation::kAllReduce, sendbuff, recvbuff, count, datatype, op, 0,
                    comm);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t) {
  return collective(__func__, Operation::kBroadcast, sendbuff, recvbuff, count, datatype, ncclSum,
                    root, comm);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t) {
  return collective(__func__, Operation::kAllGather, sendbuff, recvbuff, sendcount, datatype,
                    ncclSum, 0, comm);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t) {
  return collective(__func__, Operation::kReduceScatter, sendbuff, recvbuff, recvcount, datatype,
                    op, 0, comm);
}

ncclResult_t statelessCommDiagnose(ncclComm_t comm, int* kind, int* ranks, int* count) {
  return with_comm(__func__, comm, [&] {
    require(kind && ranks && count, "a place for the answer is NULL");
    *kind = statelessNothing;
    *count = 0;
    if (comm->state() == State::kPending) {
      *kind = statelessWaiting;
      for (const int rank : comm->awaited_ranks()) ranks[(*count)++] = rank;
    } else if (comm->state() == State::kBroken) {
      *kind = diagnosis_for(comm->fault().cause);
      for (int rank = 0; rank < comm->size(); ++rank) {
        if (comm->fault().ranks[rank]) ranks[(*count)++] = rank;
      }
    }
    return ncclSuccess;
  });
}

ncclResult_t statelessCommLabelNextCall(ncclComm_t comm, const char* label) {
  return with_comm(__func__, comm, [&] {
    require(label, "the label is NULL");
    comm->label_next_call(label);
    return ncclSuccess;
  });
}
