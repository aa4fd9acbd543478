// The calls that a rank has queued on one communicator. Once they are launched, the collectives run
// in order and the transfers run beside them.
#pragma once

#include <memory>
#include <vector>

#include "collectives/collective.h"
#include "communicator/batches.h"
#include "communicator/split.h"
#include "transfers/exchange.h"

namespace stateless {

class Agenda {
 public:
  Agenda(shm::Segment& segment, kernels::Level level);

  void add(Request&& request);
  void add(std::shared_ptr<Split> split);
  bool empty() const { return collectives_.empty() && transfers_.empty(); }
  bool running() const { return runner_.running() || exchange_.running() || batches_.running(); }
  // They run only while the agenda has no other calls.
  Batches& batches() { return batches_; }
  const Batches& batches() const { return batches_; }
  // Whether this rank sends to itself as often as it receives from itself.
  bool balanced() const { return own_sends_ == 0; }
  // Forgets the calls. If they were launched, the agenda cannot be used again.
  void drop(const Fault& reason);
  void fail_splits(const Fault& reason);

  // These two throw a Fault if a call can never complete. The calls leave the agenda together, when
  // the last is done. step() does a bounded amount of work, and says whether there was any.
  void launch();
  bool step();

  // Like add() and launch() on an empty agenda, but quicker.
  void launch_collective(const Request& request) { runner_.start(request); }

  // The slower checks, for calls that are taking long. What they find is reported.
  void inspect();
  void report_mismatch() { ranks_.report_mismatch(); }
  // In order, without repeats.
  std::vector<int> awaited_ranks() const;
  int first_awaited() const;

 private:
  bool step_collectives();
  void clear();

  shm::Lockstep ranks_;
  collectives::Runner runner_;
  transfers::Exchange exchange_;
  Batches batches_;

  std::vector<Request> collectives_;
  std::vector<Request> transfers_;
  std::vector<std::shared_ptr<Split>> splits_;  // for the kSplit calls that have yet to finish
  size_t current_ = 0;                          // index into collectives_
  ptrdiff_t own_sends_ = 0;                     // less the receives
};

}  // namespace stateless
