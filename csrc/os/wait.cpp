#include "os/wait.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace stateless::os {
namespace {

timespec to_timespec(Duration duration) {
  const int64_t ns = std::chrono::nanoseconds(std::max(duration, Duration::zero())).count();
  return {ns / 1'000'000'000, ns % 1'000'000'000};
}

// futex_waitv came with Linux 5.16, so older headers lack these.
constexpr long kFutexWaitv = 449;
constexpr size_t kMostWaiters = 128;
constexpr uint32_t kWordOf32Bits = 2;
struct Waiter {
  uint64_t expected;
  uint64_t address;
  uint32_t flags;
  uint32_t reserved;
};

constexpr Duration kPollInterval = std::chrono::microseconds(200);

timespec deadline_after(Duration timeout) {
  return to_timespec((Clock::now() + timeout).time_since_epoch());
}

}  // namespace

bool futex_wait(const std::vector<Bell>& bells, Duration timeout) {
  if (bells.size() > 1 && bells.size() <= kMostWaiters) {
    std::vector<Waiter> waiters;
    for (const Bell& bell : bells) {
      waiters.push_back({bell.seen, reinterpret_cast<uintptr_t>(bell.word), kWordOf32Bits, 0});
    }
    const timespec end = deadline_after(timeout);
    const long woken =
        ::syscall(kFutexWaitv, waiters.data(), waiters.size(), 0, &end, CLOCK_MONOTONIC);
    if (woken >= 0 || errno == EAGAIN || errno == ETIMEDOUT) return true;
    if (errno == EINTR) return false;
  }
  // Where the kernel cannot watch several words, the caller has to look at the others often.
  const timespec end =
      deadline_after(bells.size() > 1 ? std::min(timeout, kPollInterval) : timeout);
  const auto& [word, seen, mask] = bells.front();
  return ::syscall(SYS_futex, word, FUTEX_WAIT_BITSET, seen, &end, nullptr, mask) == 0 ||
         errno != EINTR;
}

bool wait_readable(const std::vector<int>& fds, Duration timeout) {
  std::vector<pollfd> polled;
  for (int fd : fds) polled.push_back({fd, POLLIN, 0});
  const timespec limit = to_timespec(timeout);
  return ::ppoll(polled.data(), polled.size(), &limit, nullptr) >= 0 || errno != EINTR;
}

void futex_wake(const std::atomic<uint32_t>& word, uint32_t mask) noexcept {
  ::syscall(SYS_futex, &word, FUTEX_WAKE_BITSET, INT_MAX, nullptr, nullptr, mask);
}

}  // namespace stateless::os
