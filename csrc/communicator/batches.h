// Sets of calls that run side by side, and each end by themselves. Within one, the collectives run
// in order and the transfers beside them. No two share a lane: the collectives, or a channel.
#pragma once

#include <atomic>
#include <list>
#include <vector>

#include "collectives/collective.h"
#include "transfers/exchange.h"

namespace stateless {

class Batches {
 public:
  Batches(shm::Segment& segment, collectives::Runner& runner)
      : segment_(segment), runner_(runner) {}

  bool running() const { return !batches_.empty(); }
  // Why the calls cannot start now, or null.
  const char* obstacle(const std::vector<Request>& calls) const;
  // These two throw a Fault if a call can never complete. `done` is set to 1 once all have.
  void start(std::vector<Request> calls, int* done);
  bool step();
  void drop() { batches_.clear(); }

  // Any thread may ask that the caller get control back. The end of a batch does so too.
  void wake() {
    woken_ = true;
    segment_.wake(segment_.rank());
  }
  bool take_wake() { return woken_.load(std::memory_order_relaxed) && woken_.exchange(false); }

  void inspect();
  std::vector<int> awaited_ranks() const;  // apart from those of a collective
  int first_awaited() const { return batches_.front().exchange.first_awaited(); }

 private:
  struct Batch {
    Batch(shm::Segment& segment, int* done) : exchange(segment), done(done) {}

    bool has_collectives_left() const { return current < collectives.size(); }

    std::vector<Request> collectives;
    std::vector<Request> transfers;
    size_t current = 0;
    transfers::Exchange exchange;
    int* done;
  };

  bool step(Batch& batch);

  shm::Segment& segment_;
  collectives::Runner& runner_;
  std::list<Batch> batches_;
  std::atomic<bool> woken_ = false;
};

}  // namespace stateless
