// Calls that are launched together, and the way into a communicator that may be part of them.
//
// A non-blocking group outlives ncclGroupEnd, and polling any of its communicators works on all of
// them. Their owners may be different threads by then, so every entry takes the group's lock.
#pragma once

#include <mutex>
#include <vector>

#include "api/errors.h"

namespace stateless::api {

// How long a non-blocking communicator works before it returns ncclInProgress.
constexpr os::Duration kCallSlice = std::chrono::milliseconds(5);
constexpr os::Duration kPollSlice = std::chrono::milliseconds(45);

class Group {
 public:
  // Hold it to call anything below.
  std::unique_lock<std::mutex> lock();

  bool inherited() const { return origin_.inherited(); }
  // Whether its calls are still being queued, or are running.
  bool unfinished() const;
  // `blocking` must be the same for all.
  void add(ncclComm_t comm, bool blocking);
  void remove(ncclComm_t comm);

  // Ends the queueing, in one of two ways. If the group is then over, its members are let go.
  ncclResult_t launch();
  void discard();
  void advance(os::Duration limit);

 private:
  void release_members();

  const os::Origin origin_;
  std::mutex turnstile_;
  std::mutex mutex_;
  std::vector<Communicator*> members_;
  bool blocking_ = true;
  bool open_ = true;
};

// Whether this thread is between ncclGroupStart and ncclGroupEnd.
bool grouping();
// Makes `comm` part of this thread's group. Unless it is already, the group must not be locked.
void join_group(ncclComm_t comm, bool blocking);
// Passes on the result of a call that queues work. A failure makes this thread's group, if it has
// one, drop all its calls.
ncclResult_t note_result(ncclResult_t result);

// Launches what is queued on a communicator that is in no group.
ncclResult_t launch_alone(ncclComm_t comm);
// Works on what is pending for about `limit`, or to the end if it is blocking.
ncclResult_t advance(ncclComm_t comm, os::Duration limit);
// Throws unless a call from this thread may be queued on `comm`, as far as groups are concerned.
void require_no_other_group(ncclComm_t comm);

// Holds the lock of a communicator's group, if it is still in one.
class Visit {
 public:
  explicit Visit(ncclComm_t comm) {
    if (comm->group) enter(comm);
  }

 private:
  void enter(ncclComm_t comm);

  std::shared_ptr<Group> group_;
  std::unique_lock<std::mutex> lock_;
};

template <class Body>
ncclResult_t with_comm(const char* function, ncclComm_t comm, Body body) noexcept {
  return guarded(function, comm, [&] {
    require(comm, "the communicator is NULL");
    require(!comm->inherited(),
            "the communicator belongs to the process that this one forked from");
    const Visit visit(comm);
    return body();
  });
}

}  // namespace stateless::api
