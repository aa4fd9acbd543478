// The C functions that move data, and the extensions that shape how calls are compared and run.
#include <utility>

#include "api/group.h"

using namespace stateless;
using namespace stateless::api;

namespace {

ncclResult_t submit(ncclComm_t comm, Request&& request) {
  if (comm->state() == State::kBroken) return fail_with_fault(comm);
  if (comm->drafting()) {
    comm->draft(std::move(request));
    return ncclSuccess;
  }
  if (comm->group) require_no_other_group(comm);
  if (!grouping()) {
    if (is_transfer(request.call.operation)) {
      comm->enqueue(std::move(request));
      return launch_alone(comm);
    }
    comm->launch_collective(request);
    return comm->state() == State::kIdle ? ncclSuccess : advance(comm, kCallSlice);
  }
  comm->require_ready();
  join_group(comm, comm->blocking);
  comm->enqueue(std::move(request));
  return ncclSuccess;
}

void set_reduction(Request& request, ncclRedOp_t op, ncclDataType_t dtype, ncclComm_t comm) {
  if (op >= 0 && op < kReduceOpCount) {
    request.call.op = static_cast<ReduceOp>(op);
    return;
  }
  const auto found = comm->operators.find(op);
  require(found != comm->operators.end(), "unknown reduction");
  require(found->second.dtype == dtype, "the reduction was created for another data type");
  request.factor = found->second.factor;
}

ncclResult_t call(const char* function, Operation operation, const void* input, void* output,
                  size_t count, ncclDataType_t dtype, ncclRedOp_t op, int root, ncclComm_t comm) {
  return note_result(with_comm(function, comm, [&] {
    Request request;
    // First, because a refused call uses its label up.
    if (!comm->next_label.empty()) request.text.swap(comm->next_label);
    request.call = {count, root, operation, checked(dtype)};
    // A label that only repeats the dtype's name must match a peer that gave none.
    request.call.has_text = !request.text.empty() && request.text != name_of(request.call.dtype);
    request.input = static_cast<const std::byte*>(input);
    request.output = static_cast<std::byte*>(output);
    set_reduction(request, op, dtype, comm);
    return submit(comm, std::move(request));
  }));
}

}  // namespace

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kAllReduce, sendbuff, recvbuff, count, datatype, op, 0, comm);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kReduce, sendbuff, recvbuff, count, datatype, op, root, comm);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t) {
  return call(__func__, Operation::kReduceScatter, sendbuff, recvbuff, recvcount, datatype, op, 0,
              comm);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kBroadcast, sendbuff, recvbuff, count, datatype, ncclSum, root,
              comm);
}

ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t) {
  return call(__func__, Operation::kBroadcast, buff, buff, count, datatype, ncclSum, root, comm);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kAllGather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0,
              comm);
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kAllToAll, sendbuff, recvbuff, count, datatype, ncclSum, 0,
              comm);
}

ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kGather, sendbuff, recvbuff, count, datatype, ncclSum, root,
              comm);
}

ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kScatter, sendbuff, recvbuff, count, datatype, ncclSum, root,
              comm);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kSend, sendbuff, nullptr, count, datatype, ncclSum, peer, comm);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t) {
  return call(__func__, Operation::kRecv, nullptr, recvbuff, count, datatype, ncclSum, peer, comm);
}

ncclResult_t statelessCommCompare(ncclComm_t comm, const char* description) {
  return note_result(with_comm(__func__, comm, [&] {
    comm->next_label.clear();
    require(description, "the description is NULL");
    Request request;
    request.call.operation = Operation::kCompare;
    request.call.has_text = true;
    request.text = description;
    require(request.text.size() <= kLongestDescription, "a description has at most 255 bytes");
    return submit(comm, std::move(request));
  }));
}

ncclResult_t statelessCommLabelNextCall(ncclComm_t comm, const char* label) {
  return with_comm(__func__, comm, [&] {
    require(label, "the label is NULL");
    require(std::strlen(label) <= kLongestLabel, "a label has at most 31 characters");
    comm->next_label = label;
    return ncclSuccess;
  });
}

ncclResult_t statelessCommBeginBatch(ncclComm_t comm) {
  return with_comm(__func__, comm, [&] {
    if (comm->state() == State::kBroken) return fail_with_fault(comm);
    require(!comm->blocking, "a batch needs a communicator with blocking = 0");
    require(!grouping() && !comm->group, "a batch cannot begin while a group is open or running");
    comm->begin_batch();
    return ncclSuccess;
  });
}

ncclResult_t statelessCommEndBatch(ncclComm_t comm, int* done) {
  return with_comm(__func__, comm, [&] {
    comm->end_batch(done);
    return comm->state() == State::kBroken ? fail_with_fault(comm) : ncclSuccess;
  });
}

// It touches nothing that the communicator's own thread writes, not even the last error.
ncclResult_t statelessCommWake(ncclComm_t comm) {
  if (!comm || comm->inherited() || !comm->initialized()) return ncclInvalidArgument;
  comm->wake();
  return ncclSuccess;
}
