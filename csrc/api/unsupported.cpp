// The C functions that exist only so that NCCL's callers load. Each fails, and says so by name.
#include "api/group.h"

using namespace stateless::api;

namespace {

constexpr char kMembership[] =
    "the host library cannot do this; abort the communicator, and make another from a new id";
constexpr char kOneSided[] = "the host library has no one-sided calls; use ncclSend and ncclRecv";
constexpr char kDeviceApi[] = "the host library runs on CPU memory, and has no device API";

// Like any refused call, it makes an open group drop the rest.
ncclResult_t unsupported(const char* function, ncclComm_t comm, const char* why) {
  return note_result(fail(ncclInvalidUsage, comm, function, why));
}

}  // namespace

ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  return unsupported(__func__, comm, kMembership);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int*, int, ncclComm_t* newcomm, ncclConfig_t*, int) {
  if (newcomm) *newcomm = nullptr;
  return unsupported(__func__, comm, kMembership);
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId*) {
  return unsupported(__func__, comm, kMembership);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int, const ncclUniqueId*, int, ncclComm_t* newcomm,
                          ncclConfig_t*) {
  if (newcomm) *newcomm = nullptr;
  return unsupported(__func__, comm, kMembership);
}

// It stands in ncclGroupEnd's place, so it must close the group even so.
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t*) {
  const ncclResult_t result =
      unsupported(__func__, nullptr, "the host library has no model of a group's time");
  if (grouping()) ncclGroupEnd();
  return result;
}

ncclResult_t ncclPutSignal(const void*, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int,
                           unsigned, ncclComm_t comm, cudaStream_t) {
  return unsupported(__func__, comm, kOneSided);
}

ncclResult_t ncclSignal(int, int, int, unsigned, ncclComm_t comm, cudaStream_t) {
  return unsupported(__func__, comm, kOneSided);
}

ncclResult_t ncclWaitSignal(int, ncclWaitSignalDesc_t*, ncclComm_t comm, cudaStream_t) {
  return unsupported(__func__, comm, kOneSided);
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, void*) {
  return unsupported(__func__, comm, kDeviceApi);
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void*, void*) {
  return unsupported(__func__, comm, kDeviceApi);
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void*) {
  return unsupported(__func__, comm, kDeviceApi);
}

ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t, int, void*, void*) {
  return unsupported(__func__, comm, kDeviceApi);
}

// These read none of their arguments, so abi.h leaves them out.
#define STATELESS_NO_DEVICE_API(name) \
  ncclResult_t name() { return unsupported(__func__, nullptr, kDeviceApi); }

STATELESS_NO_DEVICE_API(ncclGetLsaDevicePointer)
STATELESS_NO_DEVICE_API(ncclGetLsaMultimemDevicePointer)
STATELESS_NO_DEVICE_API(ncclGetMultimemDevicePointer)
STATELESS_NO_DEVICE_API(ncclGetPeerDevicePointer)
STATELESS_NO_DEVICE_API(ncclGinInboxA2ACreateRequirement)
STATELESS_NO_DEVICE_API(ncclGinOutboxCreateRequirement)
STATELESS_NO_DEVICE_API(ncclLLA2ACreateRequirement)
STATELESS_NO_DEVICE_API(ncclLsaBarrierCreateRequirement)

// The library logs nothing, so there is nothing to reset.
void ncclResetDebugInit() {}
void ncclResetDebugInitInternal() {}
