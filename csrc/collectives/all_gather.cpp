// In each step every rank posts one piece of its input and copies out everyone's. In a gather,
// only the root copies, and it posts nothing.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

// Bounds what a rank copies in a step, so that it gets back to its caller in time.
constexpr size_t kStepTotal = 8 << 20;

void consume(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (!job.delivers) return;
  const Span piece = job.piece(step);
  for (int peer = 0; peer < ranks.size(); ++peer) {
    const std::byte* from =
        peer == ranks.rank() ? job.input + piece.offset : ranks.inbox(peer, piece.bytes);
    deliver(job, peer * job.bytes + piece.offset, from, piece.bytes);
  }
}

}  // namespace

Plan plan_all_gather(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = std::min(ranks.capacity() / 2, kStepTotal / ranks.size());
  return {stride, pieces_in(bytes, stride), stage_piece, consume};
}

Plan plan_gather(size_t bytes, const shm::Lockstep& ranks) {
  Plan plan = plan_all_gather(bytes, ranks);
  plan.stage = stage_unless_root;
  return plan;
}

}  // namespace stateless::collectives
