// The C functions that manage buffers. Every transfer is copied through the communicator's own
// memory, so registering and suspending only check their arguments.
#include <cstdlib>
#include <utility>

#include "api/group.h"

using namespace stateless::api;

namespace {

constexpr size_t kWindowAlignment = 4096;
constexpr int kWindowFlags = 0x0f;
constexpr int kSuspendFlags = 0x01;

void* add_registration(ncclComm_t comm, Registration::Kind kind, void* buffer, size_t size) {
  require(buffer || size == 0, "the buffer is NULL");
  auto entry = std::make_unique<Registration>(Registration{kind, buffer});
  void* const handle = entry.get();
  comm->registrations.emplace(handle, std::move(entry));
  return handle;
}

const Registration& find_registration(ncclComm_t comm, Registration::Kind kind, void* handle) {
  const auto found = comm->registrations.find(handle);
  require(found != comm->registrations.end() && found->second->kind == kind,
          "the handle is not registered with this communicator");
  return *found->second;
}

ncclResult_t deregister(const char* function, ncclComm_t comm, Registration::Kind kind,
                        void* handle) {
  return with_comm(function, comm, [&] {
    if (!handle) return ncclSuccess;
    find_registration(comm, kind, handle);
    comm->registrations.erase(handle);
    return ncclSuccess;
  });
}

}  // namespace

ncclResult_t ncclMemAlloc(void** ptr, size_t size) {
  return guarded(__func__, nullptr, [&] {
    require(ptr, "the place for the pointer is NULL");
    *ptr = nullptr;
    if (size != 0 && ::posix_memalign(ptr, kWindowAlignment, size) != 0) throw std::bad_alloc();
    return ncclSuccess;
  });
}

ncclResult_t ncclMemFree(void* ptr) {
  std::free(ptr);
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  return with_comm(__func__, comm, [&] {
    require(handle, "the place for the handle is NULL");
    *handle = add_registration(comm, Registration::kBuffer, buff, size);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return deregister(__func__, comm, Registration::kBuffer, handle);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                    int winFlags) {
  return with_comm(__func__, comm, [&] {
    require(win, "the place for the window is NULL");
    require((winFlags & ~kWindowFlags) == 0, "unknown window flags");
    *win = static_cast<ncclWindow_t>(add_registration(comm, Registration::kWindow, buff, size));
    return ncclSuccess;
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
  return deregister(__func__, comm, Registration::kWindow, win);
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr) {
  return with_comm(__func__, comm, [&] {
    require(outUserPtr, "the place for the pointer is NULL");
    *outUserPtr = find_registration(comm, Registration::kWindow, win).buffer;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
  return with_comm(__func__, comm, [&] {
    require((flags & ~kSuspendFlags) == 0, "unknown suspend flags");
    comm->suspended |= flags != 0;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommResume(ncclComm_t comm) {
  return with_comm(__func__, comm, [&] {
    comm->suspended = false;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value) {
  return with_comm(__func__, comm, [&] {
    require(value, "the place for the value is NULL");
    require(stat >= ncclStatGpuMemSuspend && stat <= ncclStatGpuMemTotal, "unknown statistic");
    *value = stat == ncclStatGpuMemSuspended && comm->suspended;  // the rest count a GPU's bytes
    return ncclSuccess;
  });
}
