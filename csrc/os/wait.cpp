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

}  // namespace

bool futex_wait(const std::atomic<uint32_t>& word, uint32_t expected, Duration timeout) {
  const timespec limit = to_timespec(timeout);
  return ::syscall(SYS_futex, &word, FUTEX_WAIT, expected, &limit) == 0 || errno != EINTR;
}

bool wait_readable(const std::vector<int>& fds, Duration timeout) {
  std::vector<pollfd> polled;
  for (int fd : fds) polled.push_back({fd, POLLIN, 0});
  const timespec limit = to_timespec(timeout);
  return ::ppoll(polled.data(), polled.size(), &limit, nullptr) >= 0 || errno != EINTR;
}

void futex_wake_all(const std::atomic<uint32_t>& word) noexcept {
  ::syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX);
}

}  // namespace stateless::os
