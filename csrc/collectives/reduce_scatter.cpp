// In each step a rank posts one piece of every peer's block, side by side, and reduces the pieces
// that were posted for it.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

void consume(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  const std::byte* own = job.input + ranks.rank() * job.bytes + piece.offset;
  reduce_posts(job, ranks, job.output + piece.offset, own, ranks.size() * piece.bytes,
               {ranks.rank() * piece.bytes, piece.bytes});
}

}  // namespace

Plan plan_reduce_scatter(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = share_of(ranks);
  return {stride, pieces_in(bytes, stride), stage_blocks, consume};
}

}  // namespace stateless::collectives
