// One rank's handle: its life from init to failure, and the one piece of work it may have pending.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "collectives/collective.h"
#include "communicator/bootstrap.h"

namespace stateless {

enum class State { kIdle, kPending, kBroken };

// For one thread at a time. A bad request throws std::invalid_argument and changes nothing;
// whatever goes wrong after that breaks the communicator for good.
class Communicator {
 public:
  // Init is left pending.
  Communicator(const UniqueId& id, int rank, int size, bool blocking);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool inherited() const { return origin_.inherited(); }
  State state() const { return state_; }
  // Why the state is kBroken.
  const Fault& fault() const { return fault_; }
  // The ranks that the pending work waits for.
  std::vector<int> awaited_ranks() const;

  void label_next_call(std::string_view label);
  // Leaves the call pending.
  void start(Call call, const void* input, void* output);
  // Works on what is pending for about `limit`, or to the end if the communicator is blocking.
  void advance(os::Duration limit);

  // Refuses further calls.
  void finalize() { finalized_ = true; }
  // Fails the peers' pending and later calls. Only destruction may follow.
  void abort();

 private:
  void check(const Call& call, const void* input, const void* output) const;
  void attach(shm::Ticket ticket);
  bool advance_init(os::TimeSlice& slice);
  void break_with(const Fault& fault);

  const os::Origin origin_;
  const UniqueId id_;
  const int rank_;
  const int size_;
  const bool blocking_;

  State state_ = State::kPending;
  bool initialized_ = false;
  bool finalized_ = false;
  bool has_label_ = false;
  Label label_{};
  Fault fault_;

  std::optional<Reception> reception_;
  std::optional<Applicant> applicant_;
  std::optional<shm::Lockstep> ranks_;
  std::optional<collectives::Runner> runner_;
};

}  // namespace stateless
