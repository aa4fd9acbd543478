// The library's exports: the C ABI of NCCL 2.29.7, and five extensions. docs/host-library.md says
// how they differ from NCCL's. Each of NCCL's is also exported under its pnccl name. Buffers need
// no alignment. The enums have a fixed type so that a caller's bad value can be refused.
#pragma once

#include <cstddef>
#include <cstdint>

extern "C" {

using ncclComm_t = struct ncclComm*;
using ncclWindow_t = struct ncclWindow_vidmem*;
using cudaStream_t = struct CUstream_st*;

struct ncclUniqueId {
  char internal[128];
};

enum ncclResult_t : int {
  ncclSuccess,
  ncclUnhandledCudaError,
  ncclSystemError,
  ncclInternalError,
  ncclInvalidArgument,
  ncclInvalidUsage,
  ncclRemoteError,
  ncclInProgress,
  ncclTimeout,
};

enum ncclDataType_t : int {
  ncclInt8,
  ncclUint8,
  ncclInt32,
  ncclUint32,
  ncclInt64,
  ncclUint64,
  ncclFloat16,
  ncclFloat32,
  ncclFloat64,
  ncclBfloat16,
  ncclFloat8e4m3,
  ncclFloat8e5m2,
};

enum ncclRedOp_t : int { ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg };

enum ncclScalarResidence_t : int { ncclScalarDevice, ncclScalarHostImmediate };

enum ncclCommMemStat_t : int {
  ncclStatGpuMemSuspend,
  ncclStatGpuMemSuspended,
  ncclStatGpuMemPersist,
  ncclStatGpuMemTotal,
};

struct ncclTeam_t {
  int nRanks, rank, stride;
};

struct ncclSimInfo_t;
struct ncclWaitSignalDesc_t;

// The start of NCCL's struct, which only ever grows. Later fields concern GPUs and networks.
struct ncclConfig_t {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

enum statelessDiagnosis_t : int {
  statelessNothing,
  statelessWaiting,
  statelessPeerLost,
  statelessMismatch,
  statelessAborted,
};

#pragma GCC visibility push(default)

ncclResult_t ncclGetVersion(int* version);
const char* ncclGetErrorString(ncclResult_t result);
const char* ncclGetLastError(ncclComm_t comm);
ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId);

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId* commIds, ncclConfig_t* config);
ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist);
// A group of the parent and the child, which blocks if the parent does. The child's handle is
// written at the call. Without a config the child blocks if the parent does. It can outlive the
// parent.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config);
ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);
// Works or sleeps for up to about 45 ms, and less if a signal interrupts its sleep. It advances the
// communicator's whole group, and reports ncclInProgress until that is over or this communicator
// has failed. An idle communicator reports a fault only at its next call.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);
ncclResult_t ncclCommCount(ncclComm_t comm, int* count);
// 0, or the rank's device in ncclCommInitAll. No device is used.
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank);

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream);
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);

// Transfers from one rank to another keep their order, and involve no other rank. A send returns
// once its receive is posted and the rest of the data is in shared memory, even with a count of 0,
// so the receiver can finish if the sender then exits. A send to oneself needs its receive in the
// same group, and the two buffers may be the same.
ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);
// Depth is per thread, and only the outermost end launches. Each communicator's collectives then
// run in order, its transfers advance beside them, and all communicators advance together. Init and
// split can be queued too, so one thread can drive every rank. A group fails as soon as any of its
// calls does, and may have completed others.
//
// The end drops every queued call, and leaves the communicators usable, if a call was refused (that
// call's error), if blocking and non-blocking communicators are mixed (ncclInvalidArgument), or if
// a transfer to oneself lacks its other half (ncclInvalidUsage).
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();

// Each rank's products are rounded to the type, and then summed. The scalars may differ, and ranks
// compare the op as a sum. An ncclScalarDevice scalar is read when the collective begins.
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

ncclResult_t ncclMemAlloc(void** ptr, size_t size);
ncclResult_t ncclMemFree(void* ptr);
ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                    int winFlags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr);
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

ncclTeam_t ncclTeamWorld(ncclComm_t comm);
ncclTeam_t ncclTeamLsa(ncclComm_t comm);
ncclTeam_t ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam_t team, int rank);
int ncclLLA2ACalcSlots(int maxElts, int maxEltSize);
void ncclResetDebugInit();
void ncclResetDebugInitInternal();

// These return ncclInvalidUsage.
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                            ncclComm_t* newcomm, ncclConfig_t* config, int shrinkFlags);
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId);
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank,
                          ncclComm_t* newcomm, ncclConfig_t* config);
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo);
ncclResult_t ncclPutSignal(const void* localbuff, size_t count, ncclDataType_t datatype, int peer,
                           ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned flags, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned flags, ncclComm_t comm,
                        cudaStream_t stream);
ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t* signalDescs, ncclComm_t comm,
                            cudaStream_t stream);
ncclResult_t ncclCommQueryProperties(ncclComm_t comm, void* properties);
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* outDevComm);
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const void* devComm);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam_t team, int nBarriers,
                                             void* outHandle, void* outReq);
ncclResult_t ncclGetLsaDevicePointer();
ncclResult_t ncclGetLsaMultimemDevicePointer();
ncclResult_t ncclGetMultimemDevicePointer();
ncclResult_t ncclGetPeerDevicePointer();
ncclResult_t ncclGinInboxA2ACreateRequirement();
ncclResult_t ncclGinOutboxCreateRequirement();
ncclResult_t ncclLLA2ACreateRequirement();
ncclResult_t ncclLsaBarrierCreateRequirement();

// Explains the latest result, and waits for no peer. `ranks` needs room for nranks. By `kind`, it
// gets:
//   0, idle, or broken by a refused init or a system error: nobody.
//   1, waiting: those that have not reached this rank's step, and the peers of its unfinished
//      transfers. In init, just rank 0 until it has answered.
//   2, peer lost: the needed ranks that had gone when the loss was first noticed.
//   3, mismatch: two that disagree, or one whose transfer to itself does.
//   4, aborted: the first to abort.
ncclResult_t statelessCommDiagnose(ncclComm_t comm, int* kind, int* ranks, int* count);

// Names the dtype of the next collective, send or receive, in up to 31 characters, for a caller
// that moves one type as another. Ranks compare the label with the rest of the call, and a mismatch
// shows it as "dtype=complex64 as float32". The label is copied.
ncclResult_t statelessCommLabelNextCall(ncclComm_t comm, const char* label);

// A collective that moves nothing. Ranks compare `description`, of up to 255 bytes, and a mismatch
// shows it verbatim. It is copied. In a group it holds back later collectives but not transfers.
ncclResult_t statelessCommCompare(ncclComm_t comm, const char* description);

// The calls between these two are a batch, which starts at the second without waiting, beside other
// batches. It advances inside ncclCommGetAsyncError, which returns early when a batch has ended and
// its `done` has been set to 1. The communicator must be non-blocking, and takes no other calls
// while a batch runs. Two unfinished batches cannot both have collectives, or sends to one rank, or
// receives from it. A call that is refused is left out, and a batch that is refused is dropped.
ncclResult_t statelessCommBeginBatch(ncclComm_t comm);
ncclResult_t statelessCommEndBatch(ncclComm_t comm, int* done);

// From any thread, once init has ended: makes the current or next ncclCommGetAsyncError that works
// on a batch return soon.
ncclResult_t statelessCommWake(ncclComm_t comm);

// Combines `n` buffers with a built-in op, and gives the bits of an all-reduce over `n` ranks.
// `output` may be one of the inputs. It is thread-safe.
ncclResult_t statelessReduce(void* output, const void* const* inputs, int n, size_t count,
                             ncclDataType_t type, ncclRedOp_t op);

// For a float reduction in stages, with the bits of one that is made at once. The first converts
// floats to float32, or leaves them float64, and scales them by 1 / `divisor`. The second rounds
// float32 to a `type` of 8 or 16 bits. The buffers must not overlap. Both are thread-safe.
ncclResult_t statelessWiden(void* output, const void* input, size_t count, ncclDataType_t type,
                            int divisor);
ncclResult_t statelessNarrow(void* output, const void* input, size_t count, ncclDataType_t type);

// The level that an init would pick.
ncclResult_t statelessGetSimdLevel(const char** name);

#pragma GCC visibility pop

}  // extern "C"
