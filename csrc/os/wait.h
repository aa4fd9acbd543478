// Clocks, and ways to let time pass.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

namespace stateless::os {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

// How long one entry into the library may take. It starts at the first look, so a call that never
// waits never reads the clock.
class TimeSlice {
 public:
  explicit TimeSlice(Duration length) : length_(length) {}

  Duration left(Time now = Clock::now()) {
    if (end_ == Time()) end_ = now + length_;
    return end_ - now;
  }
  bool over(Time now = Clock::now()) { return left(now) <= Duration::zero(); }

 private:
  Duration length_;
  Time end_;
};

inline void cpu_relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb" ::: "memory");  // "yield" takes no time on most Arm cores
#endif
}

// A futex as a sleeper last saw it. `mask` selects the wake-ups that are meant for this sleeper.
struct Bell {
  const std::atomic<uint32_t>* word;
  uint32_t seen;
  uint32_t mask;
};

// These two may return early for no reason. They return false if a signal handler ran.
bool futex_wait(const std::vector<Bell>& bells, Duration timeout);
bool wait_readable(const std::vector<int>& fds, Duration timeout);

void futex_wake(const std::atomic<uint32_t>& word, uint32_t mask = ~0u) noexcept;

}  // namespace stateless::os
