#include "communicator/progress.h"

#include <sched.h>

#include <algorithm>
#include <forward_list>

namespace stateless {
namespace {

constexpr int kSpinsPerClockRead = 32;
// A sleep on one communicator's sockets hears nothing of the others.
constexpr os::Duration kSharedSocketSleep = std::chrono::microseconds(500);

class Driver {
 public:
  Driver(Communicator* const* communicators, size_t count, os::Duration limit)
      : begin_(communicators), end_(communicators + count), slice_(limit) {}

  void run() {
    while (first_pending()) {
      if (!step() && !wait()) return;
      if (first_pending() && (take_wake() || slice_.over())) return;
    }
  }

 private:
  static bool pending(const Communicator* one) { return one->state() == State::kPending; }

  Communicator* first_pending() const {
    for (auto one = begin_; one != end_; ++one) {
      if (pending(*one)) return *one;
    }
    return nullptr;
  }

  bool take_wake() {
    bool woken = false;
    for (auto one = begin_; one != end_; ++one) woken |= (*one)->take_wake();
    return woken;
  }

  bool step() {
    bool worked = false;
    for (auto one = begin_; one != end_; ++one) worked |= pending(*one) && (*one)->step();
    return worked;
  }

  // Returns true once a step has done work, and false if the caller should get control back.
  bool wait() {
    const Communicator& lead = *first_pending();
    const os::Time start = os::Clock::now();
    slice_.left(start);
    for (os::Time now = start;; now = os::Clock::now()) {
      if (lead.should_spin(now - start)) {
        for (int i = 0; i < kSpinsPerClockRead; ++i) {
          if (step()) return true;
          os::cpu_relax();
        }
      } else if (lead.should_yield(now - start)) {
        ::sched_yield();
        if (step()) return true;
      } else if (const std::optional<bool> outcome = sleep(now)) {
        return *outcome;
      } else if (step()) {
        return true;
      }
    }
  }

  // Empty if the wait goes on, and otherwise its result.
  std::optional<bool> sleep(os::Time now) {
    std::forward_list<shm::Sleeper> sleepers;
    std::vector<os::Bell> bells;
    const Communicator* on_sockets = nullptr;
    os::Duration timeout = slice_.left(now);
    int waiting = 0;
    for (auto one = begin_; one != end_; ++one) {
      Communicator& communicator = **one;
      if (!pending(&communicator)) continue;
      ++waiting;
      if (!communicator.bootstrapping()) {
        bells.push_back(sleepers.emplace_front(communicator.segment()).bell());
      } else if (communicator.size() != 0) {  // if not, it waits for its parent, which is here too
        on_sockets = &communicator;
      }
      timeout = std::min(timeout, communicator.inspect(now) - now);
      if (!pending(&communicator)) return true;
    }
    if (step()) return true;
    if (slice_.over(now)) return false;
    if (on_sockets && waiting > 1) timeout = std::min(timeout, kSharedSocketSleep);
    const bool undisturbed = on_sockets      ? on_sockets->await_sockets(timeout)
                             : bells.empty() ? os::wait_readable({}, kSharedSocketSleep)
                                             : os::futex_wait(bells, timeout);
    return undisturbed ? std::nullopt : std::optional(false);
  }

  Communicator* const* const begin_;
  Communicator* const* const end_;
  os::TimeSlice slice_;
};

}  // namespace

void make_progress(Communicator* const* communicators, size_t count, os::Duration limit) {
  Driver(communicators, count, limit).run();
}

}  // namespace stateless
