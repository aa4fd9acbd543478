// The C functions that make, query and end communicators.
#include <climits>
#include <utility>

#include "api/group.h"

using namespace stateless;
using namespace stateless::api;

namespace {

constexpr int kVersion = 22907;  // the first NCCL with ncclCommSuspend
constexpr unsigned kConfigMagic = 0xcafebeef;
constexpr int kNoColor = -1;

statelessDiagnosis_t diagnosis_for(Cause cause) {
  if (cause == Cause::kPeerLost) return statelessPeerLost;
  if (cause == Cause::kMismatch) return statelessMismatch;
  return cause == Cause::kAborted ? statelessAborted : statelessNothing;
}

bool wants_blocking(const ncclConfig_t* config, bool without_config) {
  if (!config) return without_config;
  require(config->size >= sizeof *config && config->magic == kConfigMagic,
          "the config was not set up with NCCL_CONFIG_INITIALIZER");
  const int blocking = config->blocking;
  require(blocking == 0 || blocking == 1 || blocking == INT_MIN, "blocking must be 0 or 1");
  return blocking != 0;
}

// Runs `queue`, which writes `count` new handles, as a group or as part of the caller's. If it is
// seen to fail here, no handle is left.
template <class Queue>
ncclResult_t make_handles(const char* function, ncclComm_t* handles, int count, Queue queue) {
  if (!handles) {
    return note_result(
        fail(ncclInvalidArgument, nullptr, function, "the place for the communicator is NULL"));
  }
  std::fill_n(handles, count, nullptr);
  ncclGroupStart();
  const ncclResult_t queued = note_result(queue());
  const ncclResult_t ended = ncclGroupEnd();
  const ncclResult_t result = queued != ncclSuccess ? queued : ended;
  if (result != ncclSuccess && result != ncclInProgress) {
    for (int i = 0; i < count; ++i) ncclCommDestroy(std::exchange(handles[i], nullptr));
  }
  return result;
}

ncclResult_t init(const char* function, ncclComm_t* out, int nranks, const ncclUniqueId* id,
                  int rank, const ncclConfig_t* config) {
  return make_handles(function, out, 1, [&] {
    return guarded(function, nullptr, [&] {
      require(id, "there must be from 1 to nranks unique ids");
      Seat seat{{}, rank, nranks};
      std::memcpy(&seat.id, id, sizeof seat.id);
      *out = new ncclComm(seat, wants_blocking(config, true));
      join_group(*out, (*out)->blocking);
      return ncclSuccess;
    });
  });
}

ncclResult_t release(const char* function, ncclComm_t comm, bool abort) {
  const std::unique_ptr<ncclComm> owner(comm);
  if (!comm || comm->inherited()) return ncclSuccess;
  return guarded(function, nullptr, [&] {
    if (comm->group) {
      const auto lock = comm->group->lock();
      comm->group->remove(comm);
      comm->abandon_splits();
    }
    if (abort) comm->abort();
    return ncclSuccess;
  });
}

void require_seat(ncclComm_t comm) {
  require(comm->size() != 0,
          "the split has not finished; poll ncclCommGetAsyncError until it ends");
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  return guarded(__func__, nullptr, [&] {
    require(version, "the place for the version is NULL");
    *version = kVersion;
    return ncclSuccess;
  });
}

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
  return init(__func__, comm, nranks, &commId, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return init(__func__, comm, nranks, &commId, rank, config);
}

// Every rank has the same ids, and on one host the first is enough.
ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId* commIds, ncclConfig_t* config) {
  const ncclUniqueId* const first = nId >= 1 && nId <= nranks ? commIds : nullptr;
  return init(__func__, newcomm, nranks, first, myrank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist) {
  const char* const function = __func__;
  const bool in_range = ndev >= 1 && ndev <= kMaxRanks;
  return make_handles(function, comm, in_range ? ndev : 0, [&] {
    return guarded(function, nullptr, [&] {
      require(in_range, "ndev must be from 1 to 1024");
      const UniqueId id = UniqueId::generate();
      for (int rank = 0; rank < ndev; ++rank) {
        comm[rank] = new ncclComm(Seat{id, rank, ndev}, true);
        comm[rank]->device = devlist ? devlist[rank] : rank;
        join_group(comm[rank], true);
      }
      return ncclSuccess;
    });
  });
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  const char* const function = __func__;
  return make_handles(function, newcomm, 1, [&] {
    const ncclResult_t result = with_comm(function, comm, [&] {
      comm->next_label.clear();
      require(color >= kNoColor, "a color must not be negative, except for NCCL_SPLIT_NOCOLOR");
      const bool blocking = wants_blocking(config, comm->blocking);
      if (comm->state() == State::kBroken) return fail_with_fault(comm);
      require_no_other_group(comm);
      comm->require_ready();
      join_group(comm, comm->blocking);
      const std::shared_ptr<Split> split = comm->enqueue_split(color, key);
      if (color == kNoColor) return ncclSuccess;
      *newcomm = new ncclComm(split, blocking);
      (*newcomm)->device = comm->device;
      return ncclSuccess;
    });
    if (result != ncclSuccess || !*newcomm) return result;
    // Apart from the above, which may hold the group's lock. The parent decides if the call blocks.
    return guarded(function, comm, [&] {
      join_group(*newcomm, comm->blocking);
      return ncclSuccess;
    });
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  return with_comm(__func__, comm, [&] {
    comm->finalize();
    return grouping() ? ncclSuccess : advance(comm, kCallSlice);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return release(__func__, comm, false); }

ncclResult_t ncclCommAbort(ncclComm_t comm) { return release(__func__, comm, true); }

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
    require_seat(comm);
    *count = comm->size();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return with_comm(__func__, comm, [&] {
    require(device, "the place for the device is NULL");
    *device = comm->device;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return with_comm(__func__, comm, [&] {
    require(rank, "the place for the rank is NULL");
    require_seat(comm);
    *rank = comm->rank();
    return ncclSuccess;
  });
}

ncclResult_t statelessCommDiagnose(ncclComm_t comm, int* kind, int* ranks, int* count) {
  return with_comm(__func__, comm, [&] {
    require(kind && ranks && count, "a place for the answer is NULL");
    *kind = statelessNothing;
    *count = 0;
    if (comm->state() == State::kBroken) {
      *kind = diagnosis_for(comm->fault().cause);
      for (int rank = 0; rank < comm->size(); ++rank) {
        if (comm->fault().ranks[rank]) ranks[(*count)++] = rank;
      }
    } else if (comm->state() == State::kPending || comm->group) {
      *kind = statelessWaiting;
      for (const int rank : comm->awaited_ranks()) ranks[(*count)++] = rank;
    }
    return ncclSuccess;
  });
}
