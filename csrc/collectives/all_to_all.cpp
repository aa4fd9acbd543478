// In each step a rank posts one piece of every peer's block, side by side, and copies out the
// pieces that were posted for it. In a scatter, only the root posts.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

const std::byte* piece_from(int peer, const Job& job, const shm::Lockstep& ranks, Span piece) {
  if (peer == ranks.rank()) return job.input + peer * job.bytes + piece.offset;
  return ranks.inbox(peer, ranks.size() * piece.bytes) +
         block_place(peer, ranks.rank(), piece.bytes);
}

void consume_all(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  for (int peer = 0; peer < ranks.size(); ++peer) {
    deliver(job, peer * job.bytes + piece.offset, piece_from(peer, job, ranks, piece), piece.bytes);
  }
}

void stage_root(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (ranks.rank() == job.root) stage_blocks(job, ranks, step);
}

void consume_root(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  deliver(job, piece.offset, piece_from(job.root, job, ranks, piece), piece.bytes);
}

}  // namespace

Plan plan_all_to_all(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = share_of(ranks);
  return {stride, pieces_in(bytes, stride), stage_blocks, consume_all};
}

Plan plan_scatter(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = share_of(ranks);
  return {stride, pieces_in(bytes, stride), stage_root, consume_root};
}

}  // namespace stateless::collectives
