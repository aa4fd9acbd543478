// In each step every rank posts one piece of its input and copies out everyone's. In a gather,
// only the root copies, and it posts nothing.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

// Bounds what a rank copies in a step, so that it gets back to its caller in time.
constexpr size_t kStepTotal = 8 << 20;
// Short, since the first piece is posted with nothing to overlap.
constexpr size_t kPairStride = 64 << 10;

void consume(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (!job.delivers) return;
  const Span piece = job.piece(step);
  for (int peer = 0; peer < ranks.size(); ++peer) {
    const std::byte* from =
        peer == ranks.rank() ? job.input + piece.offset : ranks.inbox(peer, piece.bytes);
    deliver(job, peer * job.bytes + piece.offset, from, piece.bytes);
  }
}

// Two ranks post the next piece as they copy out the present one.
void consume_pair(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step), next = job.piece(step + 1);
  const int peer = 1 - ranks.rank();
  deliver(job, ranks.rank() * job.bytes + piece.offset, job.input + piece.offset, piece.bytes);
  deliver_and_fetch(job, {peer * job.bytes + piece.offset, piece.bytes},
                    ranks.inbox(peer, piece.bytes), next, ranks.outbox(next.bytes));
}

void stage_pair(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (step == 0) stage_piece(job, ranks, step);
}

size_t stride_for(const shm::Lockstep& ranks) {
  return std::min(ranks.capacity() / 2, kStepTotal / ranks.size());
}

}  // namespace

Plan plan_all_gather(size_t bytes, const shm::Lockstep& ranks) {
  if (ranks.size() == 2)
    return {kPairStride, pieces_in(bytes, kPairStride), stage_pair, consume_pair};
  const size_t stride = stride_for(ranks);
  return {stride, pieces_in(bytes, stride), stage_piece, consume};
}

Plan plan_gather(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = stride_for(ranks);
  return {stride, pieces_in(bytes, stride), stage_unless_root, consume};
}

}  // namespace stateless::collectives
