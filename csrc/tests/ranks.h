// Ranks for tests, made through the C API alone.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "api/abi.h"

namespace test {

ncclUniqueId new_id();

// Begins a non-blocking init.
ncclComm_t begin_init(const ncclUniqueId& id, int rank, int size);
ncclResult_t poll(ncclComm_t comm);
// Polls for as long as the result is ncclInProgress.
ncclResult_t finish(ncclComm_t comm, ncclResult_t result = ncclInProgress);
ncclComm_t join(const ncclUniqueId& id, int rank, int size);

// Runs body(rank) on a thread for each rank.
void in_threads(int size, const std::function<void(int)>& body);

// Begins a sum of one int32, in place.
ncclResult_t begin_sum(ncclComm_t comm, int& value);

// These begin a transfer of int32s.
ncclResult_t begin_send(ncclComm_t comm, const std::vector<int>& data, int peer);
ncclResult_t begin_recv(ncclComm_t comm, std::vector<int>& data, int peer);
// Data that differs with the seed and from place to place.
std::vector<int> pattern(size_t count, int seed);

// Runs `queue` between ncclGroupStart and ncclGroupEnd, and returns the latter's result.
ncclResult_t in_group(const std::function<void()>& queue);

struct Diagnosis {
  int kind;
  std::vector<int> ranks;
  bool operator==(const Diagnosis& other) const {
    return kind == other.kind && ranks == other.ranks;
  }
};
Diagnosis diagnose(ncclComm_t comm);

// All ranks of one non-blocking communicator. A single thread can drive them in a chosen order.
class World {
 public:
  explicit World(int size);
  World(const World&) = delete;
  ~World();

  ncclComm_t operator[](int rank) const { return comms_[rank]; }
  void abort(int rank);
  void destroy(int rank);

 private:
  std::vector<ncclComm_t> comms_;
};

// A forked process, which is killed with its parent or this object.
class Child {
 public:
  explicit Child(const std::function<void()>& body);
  Child(const Child&) = delete;
  ~Child() { kill(); }

  pid_t pid() const { return pid_; }
  void kill();
  bool succeeds();

 private:
  pid_t pid_;
};

// Counts what a communicator could leave behind in this process.
struct Resources {
  static Resources now();
  bool operator==(const Resources& other) const {
    return descriptors == other.descriptors && mapped_bytes == other.mapped_bytes;
  }

  size_t descriptors = 0;
  size_t mappings = 0;
  size_t mapped_bytes = 0;
};

}  // namespace test
