// Anonymous shared memory, and locks on it that the kernel drops when their holder dies.
#pragma once

#include <cstddef>

#include "os/descriptor.h"
#include "os/random.h"

namespace stateless::os {

Descriptor create_shared_file(size_t bytes);

// Opens `file` anew and locks byte `index`. The lock belongs to the new open file description, so
// it travels with the descriptor over a socket and tells apart two holders in one process.
Descriptor open_locked(const Descriptor& file, int index);
// Whether another open file description holds the lock on byte `index`.
bool is_locked(const Descriptor& file, int index);
void unlock(const Descriptor& file) noexcept;

// A mapping that a forked child drops at once, since it would keep the file and its locks alive.
class Mapping {
 public:
  // Callers in one process that give the same key share one mapping. That saves page tables, and
  // lets ThreadSanitizer see that ranks which are threads touch the same memory.
  Mapping(const Descriptor& file, size_t bytes, const Token& key);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  // Best effort: takes the page faults now, and on the caller's NUMA node.
  void prefault(size_t offset, size_t bytes) const;

 private:
  const Origin origin_;
  const Token key_;
  std::byte* data_;
};

}  // namespace stateless::os
