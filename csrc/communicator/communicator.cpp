#include "communicator/communicator.h"

#include <stdexcept>
#include <utility>

namespace stateless {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinTime = 20us;
constexpr auto kYieldTime = 250us;
// A rank cannot sleep on its sockets and on the futex at once, so it looks at the rest this often.
constexpr auto kBootstrapInterval = 25ms;

[[noreturn]] void refuse(const std::string& reason) { throw std::invalid_argument(reason); }

bool reads_input(Operation operation, bool is_root) {
  if (operation == Operation::kBroadcast || operation == Operation::kScatter) return is_root;
  return operation != Operation::kRecv;
}

bool writes_output(Operation operation, bool is_root) {
  if (operation == Operation::kReduce || operation == Operation::kGather) return is_root;
  return operation != Operation::kSend;
}

}  // namespace

Communicator::Communicator(const Seat& seat) : seat_(seat) {
  if (!seat.id.valid()) refuse("the unique id was not made by the host library's ncclGetUniqueId");
  if (size() < 1 || size() > kMaxRanks) {
    refuse("nranks is " + std::to_string(size()) + ", but must be from 1 to " +
           std::to_string(kMaxRanks));
  }
  if (rank() < 0 || rank() >= size()) {
    refuse("rank " + std::to_string(rank()) +
           " is out of range for nranks=" + std::to_string(size()));
  }
}

std::vector<int> Communicator::awaited_ranks() const {
  if (agenda_) return agenda_->awaited_ranks();
  return rank() != 0 ? std::vector<int>{0} : std::vector<int>{};
}

void Communicator::require_ready() const {
  if (state_ == State::kPending) {
    refuse("earlier work is still in progress; poll ncclCommGetAsyncError until it ends");
  }
  if (finalized_) refuse("the communicator has been finalized");
  if (drafting()) refuse("a batch has been begun, and not ended");
}

void Communicator::check(const Request& request) const {
  const Call& call = request.call;
  if (call.root < 0 || call.root >= size()) {
    refuse((is_transfer(call.operation) ? "peer " : "root ") + std::to_string(call.root) +
           " is out of range for nranks=" + std::to_string(size()));
  }
  ptrdiff_t total;
  if (__builtin_mul_overflow(call.count, size_of(call.dtype) * size(), &total)) {
    refuse("count " + std::to_string(call.count) + " is larger than any buffer");
  }
  const bool is_root = call.root == rank();
  if (call.count != 0 && ((!request.input && reads_input(call.operation, is_root)) ||
                          (!request.output && writes_output(call.operation, is_root)))) {
    refuse("a buffer is NULL");
  }
}

void Communicator::enqueue(Request&& request) {
  require_ready();
  check(request);
  agenda_->add(std::move(request));
}

std::shared_ptr<Split> Communicator::enqueue_split(int color, int key) {
  require_ready();
  auto split = std::make_shared<Split>(segment_, color, key);
  agenda_->add(split);
  return split;
}

template <class Body>
void Communicator::or_break(Body body) {
  try {
    body();
  } catch (const Fault& fault) {
    break_with(fault);
  } catch (const std::exception& error) {
    break_with({Cause::kSystem, {}, "rank " + std::to_string(rank()) + ": " + error.what()});
  }
}

void Communicator::launch() {
  if (state_ != State::kIdle || agenda_->empty()) return;
  state_ = State::kPending;
  or_break([&] { agenda_->launch(); });
}

void Communicator::launch_collective(const Request& request) {
  require_ready();
  check(request);
  state_ = State::kPending;
  or_break([&] { agenda_->launch_collective(request); });
  // The last rank to arrive is done at once, and the others are waiting for its next call.
  if (state_ == State::kPending) step();
}

void Communicator::begin_batch() {
  if (drafting()) refuse("a batch has been begun already");
  if (finalized_ || !agenda_ || !agenda_->batches().running()) require_ready();
  draft_.emplace();
}

void Communicator::draft(Request&& request) {
  check(request);
  draft_->push_back(std::move(request));
}

void Communicator::end_batch(int* done) {
  if (!drafting()) refuse("no batch has been begun");
  std::vector<Request> calls = *std::exchange(draft_, std::nullopt);
  if (!done) refuse("the place for the batch's end is NULL");
  *done = 0;
  if (state_ == State::kBroken) return;
  if (const char* reason = agenda_->batches().obstacle(calls)) refuse(reason);
  state_ = State::kPending;
  or_break([&] { agenda_->batches().start(std::move(calls), done); });
}

void Communicator::discard() {
  const Fault reason(Cause::kRefused, {},
                     "the call that was to make this communicator was dropped");
  if (agenda_) {
    agenda_->drop(reason);
  } else if (state_ == State::kPending) {
    break_with(reason);
  }
}

bool Communicator::step() {
  bool worked = false;
  or_break([&] {
    if (!initialized_) worked = step_bootstrap();
    if (!agenda_ || !agenda_->step()) return;
    worked = true;
    if (agenda_->running()) return;
    if (!initialized_) finish_init();
    state_ = State::kIdle;
  });
  return worked || state_ != State::kPending;
}

os::Time Communicator::inspect(os::Time now) {
  os::Time next = bootstrapping() ? now + kBootstrapInterval : os::Time::max();
  or_break([&] {
    if (split_ && bootstrapping()) split_->check_siblings(now);
    if (!agenda_) return;
    next = std::min(next, segment_->probe(now));
    agenda_->inspect();
  });
  return next;
}

// On a busy machine the rank that we wait for may be queued behind us, and a spin would delay it.
bool Communicator::should_spin(os::Duration waited) const {
  return waited < spin_until_ && !segment_->shares_cpu_with(agenda_->first_awaited());
}

bool Communicator::await_sockets(os::Duration timeout) const {
  if (applicant_) return applicant_->wait(timeout);
  return reception_ ? reception_->wait(timeout) : os::wait_readable({}, timeout);
}

// True if it brought the bootstrap to an end.
bool Communicator::step_bootstrap() {
  if (!bootstrapping()) return false;
  if (size() == 0) {
    const std::optional<Seat> seat = split_->seat();
    if (!seat) return false;
    seat_ = *seat;
  }
  if (rank() != 0) {
    if (!applicant_) applicant_.emplace(seat_.id, rank(), size());
    std::optional<shm::Ticket> ticket = applicant_->apply();
    if (!ticket) return false;
    applicant_.reset();
    attach(std::move(*ticket));
  } else {
    if (!segment_ && size() > 1) reception_.emplace(seat_.id);
    if (!segment_) attach(shm::Segment::create(size()));
    if (reception_) reception_->serve(*segment_);
  }
  return !bootstrapping();
}

// Init ends with a step of its own, which makes it fail and complete like any collective.
void Communicator::attach(shm::Ticket ticket) {
  segment_ = std::make_shared<shm::Segment>(std::move(ticket), rank(), size());
  agenda_.emplace(*segment_, level_);
  agenda_->launch_collective(Request{});
}

void Communicator::finish_init() {
  // The union, because ranks that are each pinned to a core of their own are not crowded.
  os::CpuSet cpus;
  for (int peer = 0; peer < size(); ++peer) cpus |= segment_->member(peer).cpus;
  const int running = std::min(size(), static_cast<int>(cpus.count()));
  // Under a quota a yield finds the core idle, and burns time that the peers need.
  const bool throttled = os::cpu_quota() < running;
  spin_until_ = running < size() || throttled ? 0us : kSpinTime;
  yield_until_ = throttled ? kSpinTime : kYieldTime;
  split_.reset();
  initialized_ = true;
}

void Communicator::break_with(const Fault& fault) {
  state_ = State::kBroken;
  fault_ = fault;
  applicant_.reset();
  if (!agenda_) return;
  // Transfers that differ may follow from collectives that differ, which then explain more.
  if (fault.cause == Cause::kMismatch) agenda_->report_mismatch();
  segment_->report(fault);  // news only if it arose on this rank
  fault_ = segment_->fault(/*needs_all=*/false);
  agenda_->drop(fault_);
}

void Communicator::abandon_splits() {
  if (!agenda_) return;
  agenda_->fail_splits({Cause::kRefused, {}, "the parent communicator ended before it had split"});
}

// A mismatch that can be seen is recorded in the abort's place. So is a lost peer, if this rank's
// pending call needs it, or if the first call to fail is a collective.
void Communicator::abort() {
  if (!agenda_) return;
  if (!segment_->faulted()) {
    const std::vector<int> gone = segment_->gone_ranks();
    for (const int peer : gone) segment_->mark_left(peer);
    agenda_->report_mismatch();
    if (state_ == State::kPending) agenda_->inspect();
    const Fault aborted(Cause::kAborted, {rank()},
                        "rank " + std::to_string(rank()) + " aborted the communicator");
    segment_->report(aborted, gone.empty() ? aborted : Fault::peers_lost(gone));
  }
  // Ranks that have already called would otherwise see only a closed socket, and not the cause.
  if (reception_ && reception_->open()) reception_->serve(*segment_);
}

}  // namespace stateless
