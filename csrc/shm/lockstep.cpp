#include "shm/lockstep.h"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace stateless::shm {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinTime = 20us;
constexpr auto kYieldTime = 250us;
constexpr auto kProbeInterval = 50ms;
constexpr int kSpinsPerClockRead = 32;

bool same_label(const Mailbox& a, const Mailbox& b) {
  return !a.call.labelled || a.label == b.label;
}

}  // namespace

Lockstep::Lockstep(Ticket ticket, int rank, int size) : segment_(std::move(ticket), rank, size) {}

void Lockstep::adapt_to_cpus() {
  // The union, because ranks that are each pinned to a core of their own are not crowded.
  os::CpuSet cpus;
  for (int peer = 0; peer < size(); ++peer) cpus |= segment_.member(peer).cpus;
  const int running = std::min(size(), static_cast<int>(cpus.count()));
  // Under a quota a yield finds the core idle, and burns time that the peers need.
  const bool throttled = os::cpu_quota() < running;
  spin_until_ = running < size() || throttled ? 0us : kSpinTime;
  yield_until_ = throttled ? kSpinTime : kYieldTime;
}

void Lockstep::post(const Call& call, const Label& label) {
  ++step_;
  call_ = call;
  posted_ = 0;
  agreed_ = true;
  waiting_since_ = {};

  // Written only on a change, so that peers keep it in their caches.
  if (const int cpu = ::sched_getcpu(); cpu != cpu_) segment_.member(rank()).cpu = cpu_ = cpu;

  Mailbox& mailbox = segment_.mailbox(rank(), step_);
  if (call.labelled) mailbox.label = label;
  mailbox.call = call;
  mailbox.step = step_;
  // Only the post that completes a step is worth waking for, and the last poster sees all others.
  if (segment_.header().sleepers != 0 && all_posted()) segment_.wake_sleepers();
}

bool Lockstep::all_posted() {
  for (; posted_ < size(); ++posted_) {
    if (posted_ == rank()) continue;
    if (!has_posted(posted_, step_)) return false;
    const Mailbox& theirs = segment_.mailbox(posted_, step_);
    agreed_ &= theirs.call == call_ && same_label(theirs, segment_.mailbox(rank(), step_));
  }
  return true;
}

bool Lockstep::wait(os::TimeSlice& slice) {
  do {
    const bool complete = all_posted();
    if (!agreed_) report(*find_mismatch(step_));
    if (const int accuser = segment_.header().accuser) {
      if (step_ < first_failed_step() && all_posted() && agreed_) return true;
      throw segment_.member(accuser - 1).fault;
    }
    if (complete) return true;
  } while (idle(slice));
  return false;
}

// Lets a little time pass, in a way that suits how long the wait has been. False if the caller
// should hand control back.
bool Lockstep::idle(os::TimeSlice& slice) {
  const os::Time now = os::Clock::now();
  if (waiting_since_ == os::Time()) {
    waiting_since_ = now;
    next_probe_ = now + kProbeInterval;
  }
  // On a busy machine the rank that we wait for may be queued behind us, and a spin would delay it.
  if (now - waiting_since_ < spin_until_ && segment_.member(posted_).cpu != cpu_) {
    for (int i = 0; i < kSpinsPerClockRead && !all_posted(); ++i) os::cpu_relax();
    return true;
  }
  if (now - waiting_since_ < yield_until_) {
    ::sched_yield();
    return true;
  }

  // all_posted() stops at the first late rank, and those behind it may already disagree.
  if (const auto mismatch = find_mismatch(step_)) {
    report(*mismatch);
    return true;
  }
  if (segment_.header().someone_left || probe_is_due(now)) {
    // In this order: a peer that completed the call before it left has seen every post.
    if (const std::vector<int> gone = segment_.gone_ranks(); !gone.empty()) {
      if (!all_posted()) report(Fault::peers_lost(gone));
      return true;
    }
  }
  return !slice.over(now) && sleep(std::min(slice.left(now), next_probe_ - now));
}

// A probe costs a system call for each peer, so a rank skips its turn if another has probed since
// its last.
bool Lockstep::probe_is_due(os::Time now) {
  if (now < next_probe_) return false;
  next_probe_ = now + kProbeInterval;
  std::atomic<uint32_t>& probes = segment_.header().probes;
  const bool due = probes == probes_seen_;
  probes_seen_ = due ? ++probes : probes.load();
  return due;
}

bool Lockstep::sleep(os::Duration timeout) {
  Header& header = segment_.header();
  // A waker makes its change and then looks for sleepers; we sign in and then look for changes.
  ++header.sleepers;
  const uint32_t bell = header.bell;
  const bool changed = all_posted() || header.accuser != 0 || header.someone_left;
  const bool undisturbed = changed || os::futex_wait(header.bell, bell, timeout);
  --header.sleepers;
  return undisturbed;
}

std::vector<int> Lockstep::missing_ranks() const {
  std::vector<int> missing;
  for (int peer = 0; peer < size(); ++peer) {
    if (!has_posted(peer, step_)) missing.push_back(peer);
  }
  return missing;
}

// Safe for our current step and the next: their mailboxes are not reused until we post again.
std::optional<Fault> Lockstep::find_mismatch(uint64_t step) const {
  int first = -1;
  for (int peer = 0; peer < size(); ++peer) {
    if (!has_posted(peer, step)) continue;
    if (first < 0) first = peer;
    const Mailbox& a = segment_.mailbox(first, step);
    const Mailbox& b = segment_.mailbox(peer, step);
    if (a.call == b.call && same_label(a, b)) continue;
    return Fault(Cause::kMismatch, {first, peer},
                 "rank " + std::to_string(first) + " called " + describe(a.call, a.label) +
                     " but rank " + std::to_string(peer) + " called " + describe(b.call, b.label));
  }
  return std::nullopt;
}

void Lockstep::report(const Fault& fault) {
  std::atomic<int32_t>& accuser = segment_.header().accuser;
  if (accuser != 0) return;
  segment_.member(rank()).fault = fault;
  int32_t nobody = 0;
  accuser.compare_exchange_strong(nobody, rank() + 1);
  first_failed_step();  // decided now, so that a rank which arrives later cannot complete the step
  segment_.wake_sleepers();
}

void Lockstep::abort() {
  if (segment_.header().accuser != 0) return;
  for (const uint64_t step : {step_, step_ + 1}) {
    if (const auto mismatch = find_mismatch(step)) return report(*mismatch);
  }
  const std::vector<int> gone = segment_.gone_ranks();
  if (!gone.empty()) return report(Fault::peers_lost(gone));
  report(
      {Cause::kAborted, {rank()}, "rank " + std::to_string(rank()) + " aborted the communicator"});
}

// Only after a fault has been reported. Any rank may decide, as the accuser could die first.
uint64_t Lockstep::first_failed_step() const {
  std::atomic<uint64_t>& shared = segment_.header().first_failed_step;
  uint64_t decided = shared;
  if (decided != 0) return decided;
  uint64_t reached_by_all = step_;
  for (int peer = 0; peer < size(); ++peer) {
    const Mailbox* mailboxes = segment_.member(peer).mailboxes;
    const uint64_t reached = std::max(mailboxes[0].step.load(), mailboxes[1].step.load());
    reached_by_all = std::min(reached_by_all, reached);
  }
  shared.compare_exchange_strong(decided, reached_by_all + 1);
  return shared;
}

}  // namespace stateless::shm
