// File descriptors that a forked child does not inherit.
//
// A child made by a raw clone() skips the fork handlers, and so hides its parent's death until it
// execs or exits.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

namespace stateless::os {

// Throws std::system_error for errno.
[[noreturn]] void throw_errno(const char* what);

// Holds off fork() in every thread, so that making a resource and hiding it from children is one
// step. Never block while holding it.
std::unique_lock<std::mutex> hold_forks();

// Remembers the process that made it. Process ids would not do: a child in a new pid namespace can
// have its parent's.
class Origin {
 public:
  bool inherited() const { return generation_ != current_.load(std::memory_order_relaxed); }

 private:
  friend struct ForkHooks;
  static inline std::atomic<unsigned> current_{0};
  unsigned generation_ = current_.load(std::memory_order_relaxed);
};

// Owns a descriptor. A forked child closes its copy at once, because a copy would keep a dead
// rank's lock, socket and memory alive.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  // `open` must not block, and must set close-on-exec. If it returns -1, the result is empty and
  // errno is kept.
  static Descriptor adopt(const std::function<int()>& open);

  int get() const { return origin_.inherited() ? -1 : fd_; }
  explicit operator bool() const { return get() >= 0; }

 private:
  int fd_ = -1;
  Origin origin_;
};

}  // namespace stateless::os
