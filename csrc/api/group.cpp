#include "api/group.h"

#include <algorithm>
#include <utility>

#include "communicator/progress.h"

namespace stateless::api {
namespace {

constexpr char kUnpaired[] =
    "a rank's sends to itself and receives from itself must be in one group, and equal in number";

// Apart from the rest, so that an ungrouped call reads only a plain integer.
thread_local int depth = 0;

struct OpenGroup {
  ~OpenGroup() {
    if (!group || group->inherited()) return;
    const auto lock = group->lock();
    group->discard();
  }

  std::shared_ptr<Group> group;  // made when the first call is queued
  ncclResult_t error = ncclSuccess;
};
thread_local OpenGroup open_group;

ncclComm_t handle_of(Communicator* member) { return static_cast<ncclComm_t>(member); }

bool pending(const Communicator* member) { return member->state() == State::kPending; }

void work(Communicator* const* members, size_t count, bool blocking, os::Duration limit) {
  do {
    make_progress(members, count, blocking ? std::chrono::seconds(1) : limit);
  } while (blocking && std::any_of(members, members + count, pending));
}

}  // namespace

// A thread that polls in a loop would otherwise take the lock back before a waiting one wakes.
std::unique_lock<std::mutex> Group::lock() {
  const std::lock_guard queue(turnstile_);
  return std::unique_lock(mutex_);
}

bool Group::unfinished() const {
  return open_ || std::any_of(members_.begin(), members_.end(), pending);
}

void Group::add(ncclComm_t comm, bool blocking) {
  require(members_.empty() || blocking == blocking_,
          "blocking and non-blocking communicators cannot share a group");
  blocking_ = blocking;
  members_.push_back(comm);
}

void Group::remove(ncclComm_t comm) {
  members_.erase(std::remove(members_.begin(), members_.end(), comm), members_.end());
}

ncclResult_t Group::launch() {
  for (Communicator* member : members_) {
    if (member->can_launch()) continue;
    discard();
    return fail(ncclInvalidUsage, handle_of(member), "ncclGroupEnd", kUnpaired);
  }
  open_ = false;
  for (Communicator* member : members_) member->launch();
  advance(kCallSlice);
  if (unfinished()) return ncclInProgress;

  ncclResult_t result = ncclSuccess;
  // Backward, so that the first failure is the one that stays.
  for (auto member = members_.rbegin(); member != members_.rend(); ++member) {
    if ((*member)->state() != State::kBroken) continue;
    result = fail_with_fault(handle_of(*member));
    // A non-blocking init fails by ncclCommGetAsyncError alone, however early the cause is known.
    if (!blocking_ && !(*member)->initialized()) result = ncclInProgress;
  }
  release_members();
  return result;
}

void Group::discard() {
  open_ = false;
  for (Communicator* member : members_) member->discard();
}

void Group::advance(os::Duration limit) {
  if (!open_) work(members_.data(), members_.size(), blocking_, limit);
}

void Group::release_members() {
  for (Communicator* member : members_) handle_of(member)->group.reset();
  members_.clear();
}

bool grouping() { return depth != 0; }

void join_group(ncclComm_t comm, bool blocking) {
  if (comm->group) return;
  std::shared_ptr<Group>& group = open_group.group;
  if (!group || group->inherited()) group = std::make_shared<Group>();
  const auto lock = group->lock();
  group->add(comm, blocking);
  comm->group = group;
}

ncclResult_t note_result(ncclResult_t result) {
  if (result != ncclSuccess && grouping() && open_group.error == ncclSuccess) {
    open_group.error = result;
  }
  return result;
}

ncclResult_t launch_alone(ncclComm_t comm) {
  if (!comm->can_launch()) {
    comm->discard();
    throw UsageError(kUnpaired);
  }
  comm->launch();
  return advance(comm, kCallSlice);
}

ncclResult_t advance(ncclComm_t comm, os::Duration limit) {
  if (comm->group) {
    comm->group->advance(limit);
  } else {
    Communicator* const alone = comm;
    work(&alone, 1, comm->blocking, limit);
  }
  if (comm->state() == State::kBroken) return fail_with_fault(comm);
  return pending(comm) || (comm->group && comm->group->unfinished()) ? ncclInProgress : ncclSuccess;
}

void require_no_other_group(ncclComm_t comm) {
  require(
      !comm->group || comm->group == open_group.group,
      "an earlier group is still open or in progress; poll ncclCommGetAsyncError until it ends");
}

void Visit::enter(ncclComm_t comm) {
  group_ = comm->group;
  lock_ = group_->lock();
  if (group_->unfinished()) return;
  group_->remove(comm);
  comm->group.reset();
  lock_.unlock();
}

}  // namespace stateless::api

using namespace stateless::api;

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return guarded(__func__, nullptr, [] {
    if (depth == 0) throw UsageError("there is no ncclGroupStart to match");
    if (--depth != 0) return ncclSuccess;
    const std::shared_ptr<Group> group = std::move(open_group.group);
    const ncclResult_t error = std::exchange(open_group.error, ncclSuccess);
    if (!group || group->inherited()) return error;
    const auto lock = group->lock();
    if (error == ncclSuccess) return group->launch();
    group->discard();
    return error;
  });
}
