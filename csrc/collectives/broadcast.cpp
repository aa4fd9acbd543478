// The root posts one piece while the others copy out the piece before. They post nothing but their
// arrival.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

constexpr size_t kPairStride = 128 << 10;

// With two ranks, whole pieces take turns through the buffer. By the time a place is used again it
// has usually left the reader's cache, so the root need not take it back from there.
size_t place_of(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (ranks.size() != 2 || job.piece(step).bytes < job.stride) return 0;
  return (job.first_step + step) / 2 % (ranks.capacity() / job.stride) * job.stride;
}

void stage(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (ranks.rank() != job.root) return;
  const Span piece = job.piece(step);
  fetch(job, ranks.outbox(piece.bytes) + place_of(job, ranks, step), piece.offset, piece.bytes);
}

void consume(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  const std::byte* from = ranks.rank() == job.root
                              ? job.input + piece.offset
                              : ranks.inbox(job.root, piece.bytes) + place_of(job, ranks, step);
  deliver(job, piece.offset, from, piece.bytes);
}

}  // namespace

Plan plan_broadcast(size_t bytes, const shm::Lockstep& ranks) {
  const size_t stride = ranks.size() == 2 ? kPairStride : ranks.capacity() / 2;
  return {stride, pieces_in(bytes, stride), stage, consume};
}

}  // namespace stateless::collectives
