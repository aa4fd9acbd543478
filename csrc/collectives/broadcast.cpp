// The root posts one piece while the others copy out the piece before. They post nothing but their
// arrival.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

void stage(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (ranks.rank() == job.root) stage_piece(job, ranks, step);
}

void consume(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  const std::byte* from =
      ranks.rank() == job.root ? job.input + piece.offset : ranks.inbox(job.root, piece.bytes);
  deliver(job, piece.offset, from, piece.bytes);
}

}  // namespace

Plan plan_broadcast(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = ranks.size() == 2 ? ranks.capacity() : ranks.capacity() / 2;
  return {stride, pieces_in(bytes, stride), stage, consume};
}

}  // namespace stateless::collectives
