// One rank's handle: its life from init to failure, and the work that it has pending.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "communicator/agenda.h"
#include "communicator/bootstrap.h"

namespace stateless {

enum class State { kIdle, kPending, kBroken };

// For one thread at a time. A bad request throws std::invalid_argument and changes nothing;
// whatever goes wrong after that breaks the communicator for good.
class Communicator {
 public:
  // Both leave init pending.
  explicit Communicator(const Seat& seat);
  explicit Communicator(std::shared_ptr<Split> split) : split_(std::move(split)) {}
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // Both are 0 in a split's child until the parent's ranks have all called.
  int rank() const { return seat_.rank; }
  int size() const { return seat_.size; }
  bool inherited() const { return origin_.inherited(); }
  bool initialized() const { return initialized_; }
  State state() const { return state_; }
  // Why the state is kBroken.
  const Fault& fault() const { return fault_; }
  // The ranks that the pending work waits for.
  std::vector<int> awaited_ranks() const;

  // Throws if work is pending, or after finalize().
  void require_ready() const;
  // These queue a call on an idle communicator. A split's result is for making the child.
  void enqueue(Request&& request);
  std::shared_ptr<Split> enqueue_split(int color, int key);
  // False if the queued calls lack one half of a transfer from this rank to itself.
  bool can_launch() const { return !agenda_ || agenda_->balanced(); }
  // Leaves the queued calls pending.
  void launch();
  // Like enqueue() and launch() with nothing else queued, but quicker.
  void launch_collective(const Request& request);
  // Forgets calls that were not launched. An init among them fails.
  void discard();

  // A batch is drafted call by call, and then starts beside those that are pending.
  bool drafting() const { return draft_.has_value(); }
  void begin_batch();
  void draft(Request&& request);
  void end_batch(int* done);
  // The one call that any thread may make, once init has ended. See Batches::wake.
  void wake() { agenda_->batches().wake(); }
  bool take_wake() { return agenda_ && agenda_->batches().take_wake(); }

  // Refuses further calls.
  void finalize() { finalized_ = true; }
  // Fails the children that wait for this communicator to split. Only its end may follow.
  void abandon_splits();
  // Fails the peers' pending and later calls. Only destruction may follow.
  void abort();

  // The rest is for progress.h, and only while the state is kPending.

  // Does a bounded amount of work without waiting, and says whether there was any.
  bool step();
  // The slower checks, for work that is taking long. Returns when to call again.
  os::Time inspect(os::Time now);
  bool should_spin(os::Duration waited) const;
  bool should_yield(os::Duration waited) const { return waited < yield_until_; }
  // Whether init still depends on its sockets. If so sleep with await_sockets(), which returns
  // false if a signal arrives, and otherwise on the segment's bell.
  bool bootstrapping() const { return !segment_ || (reception_ && reception_->open()); }
  bool await_sockets(os::Duration timeout) const;
  const shm::Segment& segment() const { return *segment_; }

 private:
  template <class Body>
  void or_break(Body body);
  void check(const Request& request) const;
  bool step_bootstrap();
  void attach(shm::Ticket ticket);
  void finish_init();
  void break_with(const Fault& fault);

  const os::Origin origin_;
  const kernels::Level level_ = kernels::configured_level();
  Seat seat_{};
  State state_ = State::kPending;
  bool initialized_ = false;
  bool finalized_ = false;
  // Both count from the start of a wait.
  os::Duration spin_until_{};
  os::Duration yield_until_{};

  std::shared_ptr<Split> split_;  // until init ends, in a split's child
  std::optional<Reception> reception_;
  std::optional<Applicant> applicant_;
  std::shared_ptr<shm::Segment> segment_;
  std::optional<Agenda> agenda_;
  std::optional<std::vector<Request>> draft_;
  Fault fault_;
};

}  // namespace stateless
