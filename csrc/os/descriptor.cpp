#include "os/descriptor.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>
#include <vector>

namespace stateless::os {
namespace {

std::mutex fork_mutex;
// Never freed: other threads may still close descriptors while the process exits.
std::vector<int>& open_fds = *new std::vector<int>;

}  // namespace

struct ForkHooks {
  static void before() { fork_mutex.lock(); }
  static void in_parent() { fork_mutex.unlock(); }
  static void in_child() {
    for (int fd : open_fds) ::close(fd);
    open_fds.clear();
    ++Origin::current_;
    fork_mutex.unlock();
  }
  static const int installed;
};

// At load time, since a lazy installation could itself be cut in half by a fork.
const int ForkHooks::installed = ::pthread_atfork(before, in_parent, in_child);

void throw_errno(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

std::unique_lock<std::mutex> hold_forks() { return std::unique_lock(fork_mutex); }

Descriptor Descriptor::adopt(const std::function<int()>& open) {
  Descriptor result;
  auto no_fork = hold_forks();
  open_fds.reserve(open_fds.size() + 1);  // nothing may throw once the descriptor exists
  result.fd_ = open();
  if (result.fd_ >= 0) open_fds.push_back(result.fd_);
  return result;
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : fd_(std::exchange(other.fd_, -1)), origin_(other.origin_) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  Descriptor taken(std::move(other));
  std::swap(fd_, taken.fd_);
  std::swap(origin_, taken.origin_);
  return *this;
}

Descriptor::~Descriptor() {
  if (!*this) return;
  auto no_fork = hold_forks();
  open_fds.erase(std::find(open_fds.begin(), open_fds.end(), fd_));
  ::close(fd_);
}

}  // namespace stateless::os
