// In each step a rank posts one piece of every peer's block, side by side, and reduces the pieces
// that were posted for it.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

void consume(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  const std::byte* own = job.input + ranks.rank() * job.bytes + piece.offset;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    job.sources[peer] = ranks.inbox(peer, ranks.size() * piece.bytes) +
                        block_place(peer, ranks.rank(), piece.bytes);
  }
  reduce_sources(job, ranks, job.output + piece.offset, own, piece.bytes);
}

}  // namespace

Plan plan_reduce_scatter(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = share_of(ranks);
  return {stride, pieces_in(bytes, stride), stage_blocks, consume};
}

}  // namespace stateless::collectives
