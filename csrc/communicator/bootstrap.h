// How ranks get the shared memory. Rank 0 listens on the socket that the id names; every other rank
// connects, says who it is, and receives its ticket. Neither side has a thread: each works while
// its owner calls it.
//
// Only a caller with rank 0's uid and the id's secret is answered. A rank claimed twice, or a
// differing size, fails every rank that has joined; a claim after the communicator has formed fails
// alone. A rank that fails before it reaches rank 0 looks late, not lost, and so does a rank 0
// whose init failed before the caller came. Only the caller's deadline ends those waits.
#pragma once

#include <optional>
#include <vector>

#include "communicator/unique_id.h"
#include "shm/segment.h"

namespace stateless {

// Rank 0's side.
class Reception {
 public:
  // Throws a Fault if the id is already in use.
  explicit Reception(const UniqueId& id);

  // Answers the ranks that have called. A claim that does not fit breaks the communicator.
  void serve(shm::Segment& segment);
  // Sleeps until there may be more to serve. False if a signal arrived.
  bool wait(os::Duration timeout) const;
  // Whether some rank has yet to get its ticket.
  bool open() const { return static_cast<bool>(listener_); }

 private:
  bool answer(const os::Descriptor& caller, shm::Segment& segment);

  const UniqueId id_;
  os::Descriptor listener_;
  std::vector<os::Descriptor> callers_;
  int admitted_ = 1;
  // Replaces the listener, so that a surplus rank can tell "too late" from "not listening yet".
  os::Descriptor full_marker_;
};

// Any other rank's side.
class Applicant {
 public:
  Applicant(const UniqueId& id, int rank, int size) : id_(id), rank_(rank), size_(size) {}

  // Empty if there is no answer yet. Throws a Fault if there will be no ticket.
  std::optional<shm::Ticket> apply();
  // Sleeps until it is worth applying again. False if a signal arrived.
  bool wait(os::Duration timeout) const;

 private:
  bool connect();
  std::optional<shm::Ticket> collect();
  void throw_if_full() const;

  const UniqueId id_;
  const int rank_;
  const int size_;
  os::Descriptor socket_;
  os::Time next_try_;
  os::Duration retry_after_ = std::chrono::microseconds(100);
};

}  // namespace stateless
