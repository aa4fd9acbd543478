// Rounds take turns with two states, and two slots for each rank. A rank can begin round n + 2 only
// once all have arrived at n + 1, here or at the server, and so have finished with n.
#include "board/board.h"

#include <sched.h>

#include <algorithm>
#include <cstring>

#include "os/cpus.h"

namespace stateless {
namespace {

// A state: how many ranks have arrived, the last of them, two flags, and the round's low bits.
constexpr uint32_t kArrivals = (1 << 11) - 1;
constexpr int kLastShift = 11;
constexpr uint32_t kLast = (Board::kMostRanks - 1) << kLastShift;
constexpr uint32_t kDiverted = 1 << 21, kSleepers = 1 << 22;
constexpr int kRoundShift = 23;

constexpr os::Duration kBoardSpinTime = std::chrono::microseconds(10);
constexpr os::Duration kBoardYieldTime = std::chrono::microseconds(300);
constexpr int kLooksPerClockRead = 16;

}  // namespace

struct Board::Header {
  struct alignas(128) State {
    std::atomic<uint32_t> word;
  } states[2];
  std::atomic<int> attached;
  // The CPUs that any rank may run on.
  std::atomic<uint64_t> cpus[os::CpuSet().size() / 64];
  // Where each rank last ran. It is written only when that changes.
  alignas(128) std::atomic<int16_t> cpu_of[kMostRanks];
};

struct Board::Slot {
  uint32_t call_bytes, payload_bytes;
  char data[kSlotBytes - 8];

  // Sizes are clamped, as they come from another process.
  std::string_view call() const { return {data, std::min<size_t>(call_bytes, sizeof data)}; }
  std::string_view payload() const {
    return std::string_view(data, sizeof data).substr(call().size(), payload_bytes);
  }
};

size_t Board::bytes_for(int size) { return (1 + 2 * size) * kSlotBytes; }

Board::Board(const os::Descriptor& file, const os::Token& key, int rank, int size)
    : mapping_(file, bytes_for(size), key), rank_(rank), size_(size) {
  const os::CpuSet allowed = os::allowed_cpus();
  for (size_t cpu = 0; cpu < allowed.size(); ++cpu) {
    if (allowed[cpu]) header().cpus[cpu / 64] |= uint64_t{1} << cpu % 64;
  }
  ++header().attached;
}

bool Board::has_everyone() {
  int cpus = 0;
  for (const auto& some : header().cpus) cpus += __builtin_popcountll(some.load());
  // A spin would keep the awaited rank from running, or use up the quota that it needs.
  const bool throttled = os::cpu_quota() < std::min(cpus, size_);
  spin_time_ = cpus < size_ || throttled ? os::Duration::zero() : kBoardSpinTime;
  yield_time_ = throttled ? kBoardSpinTime : kBoardYieldTime;
  return header().attached == size_;
}

Board::Outcome Board::arrive(std::string_view call, std::optional<std::string_view> payload) {
  ++round_;
  if (const int cpu = ::sched_getcpu(); cpu != cpu_) {
    header().cpu_of[rank_].store(cpu_ = cpu, std::memory_order_relaxed);
  }
  Slot& own = slot(rank_);
  const bool fits = payload && call.size() + payload->size() <= sizeof own.data;
  if (fits) {
    own.call_bytes = call.size();
    own.payload_bytes = payload->size();
    std::copy(payload->begin(), payload->end(), std::copy(call.begin(), call.end(), own.data));
  }
  // Each arrival acquires the slots of those before it, and releases them with its own.
  const uint32_t fresh = round_ << kRoundShift;
  uint32_t seen = state().load(std::memory_order_acquire), next;
  do {
    const uint32_t now = seen >> kRoundShift == fresh >> kRoundShift ? seen : fresh;
    if (now & kDiverted) return Outcome::kDiverted;
    const int last = std::min<int>((now & kLast) >> kLastShift, size_ - 1);
    const bool agrees = fits && (!(now & kArrivals) || slot(last).call() == call);
    next = agrees ? ((now & ~kLast) + 1) | rank_ << kLastShift : now | kDiverted;
  } while (!state().compare_exchange_weak(seen, next, std::memory_order_acq_rel));
  const Outcome outcome = outcome_of(next);
  if (outcome != Outcome::kPending && next & kSleepers) os::futex_wake(state());
  return outcome;
}

bool Board::wait(os::Duration limit) {
  const os::Time start = os::Clock::now();
  const os::Duration spin_time = spin_time_.count() && !shares_cpu() ? spin_time_ : os::Duration();
  for (os::Duration waited{}; waited < std::min(yield_time_, limit);
       waited = os::Clock::now() - start) {
    const bool spins = waited < spin_time;
    for (int look = 0; look < (spins ? kLooksPerClockRead : 1); ++look) {
      spins ? os::cpu_relax() : void(::sched_yield());
      const Outcome outcome = outcome_of(state().load(std::memory_order_acquire));
      if (outcome != Outcome::kPending) return outcome == Outcome::kComplete;
    }
  }
  return sleep(start + limit);
}

// On a busy machine a rank that we wait for may be queued behind us, and a spin would delay it.
bool Board::shares_cpu() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_ && header().cpu_of[rank].load(std::memory_order_relaxed) == cpu_) return true;
  }
  return false;
}

bool Board::sleep(os::Time end) {
  bool undisturbed = true;
  uint32_t seen = state().load(std::memory_order_acquire);
  while (outcome_of(seen) == Outcome::kPending) {
    const os::Duration left = end - os::Clock::now();
    const bool gives_up = !undisturbed || left <= os::Duration::zero();
    const uint32_t next = seen | (gives_up ? kDiverted : kSleepers);
    if (!state().compare_exchange_weak(seen, next, std::memory_order_acq_rel)) continue;
    if (gives_up) {
      os::futex_wake(state());
    } else {
      undisturbed = os::futex_wait({{&state(), next, ~0u}}, left);
    }
    seen = state().load(std::memory_order_acquire);
  }
  return outcome_of(seen) == Outcome::kComplete;
}

std::string_view Board::payload_of(int rank) const { return slot(rank).payload(); }

Board::Header& Board::header() const { return *reinterpret_cast<Header*>(mapping_.data()); }

Board::Slot& Board::slot(int rank) const {
  return reinterpret_cast<Slot*>(mapping_.data())[1 + 2 * rank + round_ % 2];
}

std::atomic<uint32_t>& Board::state() const { return header().states[round_ % 2].word; }

Board::Outcome Board::outcome_of(uint32_t word) const {
  if (word & kDiverted) return Outcome::kDiverted;
  return int(word & kArrivals) == size_ ? Outcome::kComplete : Outcome::kPending;
}

}  // namespace stateless
