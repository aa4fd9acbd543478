// Two algorithms, which both reduce in rank order and so give the same bits.
//
// Direct: each rank posts a piece of its input and reduces everyone's. That takes the fewest
// steps, but a rank reads n - 1 times the data.
//
// Split: a row of n pieces is divided among the ranks. Each reduces its own piece and hands the
// result to the rest, so a rank reads less than twice the data. A post has one place for each
// rank. A peer's place carries our input for its piece of this row, and our own place carries our
// result for the row before. The two phases thus overlap, and r rows take r + 1 steps.
//
// A reduce is the same, except that only the root keeps the result.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

constexpr size_t kDirectStride = 128 << 10;
// Up to about this much reading, a step costs more than the reading that a split would save.
constexpr size_t kDirectTotal = 32 << 10;

// With two ranks both algorithms move the same data between cores. Splitting then gains only by
// halving the conversions of narrow floats, and by streaming a large output.
bool suits_direct(size_t bytes, Dtype dtype, size_t size) {
  if (size > 2) return bytes <= kDirectTotal / size;
  return is_narrow_float(dtype) ? bytes <= kDirectTotal : bytes < kernels::kStreamingBytes;
}

void consume_direct(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (!job.delivers) return;
  const Span piece = job.piece(step);
  reduce_posts(job, ranks, job.output + piece.offset, job.input + piece.offset, piece.bytes,
               {0, piece.bytes});
}

void stage_split(const Job& job, const shm::Lockstep& ranks, size_t row) {
  std::byte* outbox = ranks.outbox(ranks.capacity());
  for (int peer = 0; peer < ranks.size(); ++peer) {
    if (peer == ranks.rank()) continue;
    const Span piece = job.piece(row * ranks.size() + peer);
    fetch(job, outbox + peer * job.stride, piece.offset, piece.bytes);
  }
}

void consume_split(const Job& job, const shm::Lockstep& ranks, size_t row) {
  const Span own = job.piece(row * ranks.size() + ranks.rank());
  const size_t place = ranks.rank() * job.stride;
  std::byte* result = ranks.outbox(ranks.capacity()) + place;
  reduce_posts(job, ranks, result, job.input + own.offset, ranks.capacity(), {place, own.bytes});
  if (!job.delivers) return;
  deliver(job, own.offset, result, own.bytes);

  if (row == 0) return;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    if (peer == ranks.rank()) continue;
    const Span piece = job.piece((row - 1) * ranks.size() + peer);
    deliver(job, piece.offset, ranks.inbox(peer, ranks.capacity()) + peer * job.stride,
            piece.bytes);
  }
}

Plan plan_split(size_t bytes, const shm::Lockstep& ranks) {
  const size_t size = ranks.size();
  const size_t even_share = pieces_in(bytes, size * shm::kLine) * shm::kLine;
  const size_t stride = std::min(even_share, share_of(ranks));
  return {stride, pieces_in(bytes, size * stride) + 1, stage_split, consume_split};
}

}  // namespace

Plan plan_all_reduce(size_t bytes, Dtype dtype, const shm::Lockstep& ranks) {
  if (!suits_direct(bytes, dtype, ranks.size())) return plan_split(bytes, ranks);
  return {kDirectStride, pieces_in(bytes, kDirectStride), stage_piece, consume_direct};
}

Plan plan_reduce(size_t bytes, const shm::Lockstep& ranks) {
  // With few ranks the root reads no more by itself than it would in a split.
  if (ranks.size() > 3 && bytes > kDirectTotal) return plan_split(bytes, ranks);
  return {kDirectStride, pieces_in(bytes, kDirectStride), stage_unless_root, consume_direct};
}

}  // namespace stateless::collectives
