// A collective call as a series of lockstep steps, which can be left and resumed between any two.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "collectives/multiplier.h"
#include "kernels/reduce.h"
#include "kernels/stream.h"
#include "shm/lockstep.h"

namespace stateless::collectives {

struct Span {
  size_t offset;
  size_t bytes;
};

struct Job {
  const std::byte* input;
  std::byte* output;
  size_t bytes;  // the call's count, in bytes
  int root;
  kernels::Kernel kernel;
  kernels::Relay relay;
  const std::byte** sources;  // scratch space for one pointer a rank
  size_t stride;              // the length of a piece, from the plan
  uint64_t first_step;        // in the communicator's numbering
  Multiplier* multiplier;     // null unless the input is scaled before it is reduced
  bool delivers;              // false on a rank that has no output
  bool streams;               // whether to write the output around the cache

  // Pieces past the end are empty.
  Span piece(size_t index) const {
    const size_t offset = std::min(index * stride, bytes);
    return {offset, std::min(stride, bytes - offset)};
  }
};

// Each step runs `stage`, posts, waits for all ranks, and runs `consume`. Only `consume` may write
// the output, since only then is it known that the ranks agree.
struct Plan {
  size_t stride;
  size_t steps;
  void (*stage)(const Job&, const shm::Lockstep&, size_t step);
  void (*consume)(const Job&, const shm::Lockstep&, size_t step);
};

// Every rank must reach the same plan, so it depends only on the call and the number of ranks.
Plan plan_all_reduce(size_t bytes, const shm::Lockstep& ranks);
Plan plan_reduce(size_t bytes, const shm::Lockstep& ranks);
Plan plan_broadcast(size_t bytes, const shm::Lockstep& ranks);
Plan plan_all_gather(size_t bytes, const shm::Lockstep& ranks);
Plan plan_reduce_scatter(size_t bytes, const shm::Lockstep& ranks);
Plan plan_all_to_all(size_t bytes, const shm::Lockstep& ranks);
Plan plan_gather(size_t bytes, const shm::Lockstep& ranks);
Plan plan_scatter(size_t bytes, const shm::Lockstep& ranks);

// Runs one call at a time.
class Runner {
 public:
  Runner(shm::Lockstep& ranks, kernels::Level level);

  // Posts the first step.
  void start(const Request& request);
  // Finishes the current step and posts the next, if all ranks are there. Throws the communicator's
  // Fault.
  bool step();
  bool running() const { return step_ < plan_.steps; }

 private:
  shm::Lockstep& ranks_;
  const kernels::Level level_;
  std::vector<const std::byte*> sources_;
  Multiplier multiplier_;
  Call call_;
  std::string text_;
  Job job_{};
  Plan plan_{};
  size_t step_ = 0;
};

// At least one, so that an empty call is still compared across ranks.
inline size_t pieces_in(size_t bytes, size_t stride) {
  return bytes <= stride ? 1 : (bytes - 1) / stride + 1;
}

// The most that a rank can post for each rank in one step, in whole cache lines.
inline size_t share_of(const shm::Lockstep& ranks) {
  return ranks.capacity() / ranks.size() / shm::kLine * shm::kLine;
}

// An empty call may have null buffers, and an in-place one has nothing to move.
inline void copy_bytes(std::byte* to, const std::byte* from, size_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

// Copies from `offset` in the input.
inline void fetch(const Job& job, std::byte* to, size_t offset, size_t bytes) {
  const std::byte* from = job.input + offset;
  job.multiplier ? job.multiplier->scale(to, from, bytes) : copy_bytes(to, from, bytes);
}

// Copies to `offset` in the output.
inline void deliver(const Job& job, size_t offset, const std::byte* from, size_t bytes) {
  std::byte* to = job.output + offset;
  job.streams&& to != from ? kernels::stream_copy(to, from, bytes) : copy_bytes(to, from, bytes);
}

// Delivers `from` to the span `arriving` of the output, and then fetches the span `leaving` of the
// input into `to`, which may be `from`.
void deliver_and_fetch(const Job& job, Span arriving, const std::byte* from, Span leaving,
                       std::byte* to);

// Reduces in rank order: `own` for this rank, and for each peer what is in `job.sources`.
// Unless it is null, `copy` gets the result too.
void reduce_sources(const Job& job, const shm::Lockstep& ranks, std::byte* to, const std::byte* own,
                    size_t bytes, std::byte* copy = nullptr);

// Posts the step's piece of the input, whole.
void stage_piece(const Job& job, const shm::Lockstep& ranks, size_t step);
// The same, except on the root, whose input nobody else needs.
void stage_unless_root(const Job& job, const shm::Lockstep& ranks, size_t step);
// Posts the step's piece of each peer's block of the input, side by side.
void stage_blocks(const Job& job, const shm::Lockstep& ranks, size_t step);
// Where stage_blocks() puts a piece. With two ranks, both directions use the same place.
inline size_t block_place(int from, int to, size_t bytes) { return (to - (to > from)) * bytes; }

}  // namespace stateless::collectives
