// Two algorithms, which both reduce in rank order and so give the same bits.
//
// Direct: each rank posts a piece of its input and reduces everyone's. That takes the fewest
// steps, but a rank reads n - 1 times the data.
//
// Split: a row of n pieces is divided among the ranks. Each reduces its own piece and hands the
// result to the rest, so a rank reads less than twice the data. In each step it leaves its input
// for every peer's piece of this row, and posts its result for the row before. The two phases thus
// overlap, and r rows take r + 1 steps. A buffer has one place for each rank, and the owner's place
// is for its result.
//
// A reduce is the same, except that only the root keeps the result.
#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

constexpr size_t kDirectStride = 128 << 10;
// Up to about this much reading, a step costs more than the reading that a split would save.
constexpr size_t kDirectTotal = 32 << 10;
// Short, since the first row has nothing to overlap with, and so that a row stays in the cache.
constexpr size_t kSplitStride = 32 << 10;
// From this length on, a piece is worth halving to get a second row. See input_place().
constexpr size_t kTwoRowsFrom = 32 << 10;

// With two ranks both algorithms move the same data between cores, but a split halves the
// arithmetic, and copies in and out in one pass.
bool suits_direct(size_t bytes, size_t size) {
  return bytes <= (size == 2 ? kDirectTotal : kDirectTotal / size);
}

void consume_direct(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (!job.delivers) return;
  const Span piece = job.piece(step);
  for (int peer = 0; peer < ranks.size(); ++peer) {
    job.sources[peer] = ranks.inbox(peer, piece.bytes);
  }
  reduce_sources(job, ranks, job.output + piece.offset, job.input + piece.offset, piece.bytes);
}

// Where `from` leaves its input for the piece of `row` that `to` reduces. That is memory which
// `from` read in the step before, and so has in its cache. Two ranks trade whole buffers anyway.
// More stay in the buffers of the first step, where each pair trades its two places after each row.
// The last step reads no inputs, so the next call finds those places free.
std::byte* input_place(const Job& job, const shm::Lockstep& ranks, int from, int to, size_t row) {
  if (ranks.size() == 2) return ranks.buffer(from, job.first_step + row) + to * job.stride;
  if (row % 2 != 0) std::swap(from, to);
  return ranks.buffer(from, job.first_step) + to * job.stride;
}

// Later rows are staged as the row before is consumed.
void stage_split(const Job& job, const shm::Lockstep& ranks, size_t row) {
  for (int peer = 0; row == 0 && peer < ranks.size(); ++peer) {
    if (peer == ranks.rank()) continue;
    const Span piece = job.piece(peer);
    fetch(job, input_place(job, ranks, ranks.rank(), peer, 0), piece.offset, piece.bytes);
  }
}

void reduce_own_piece(const Job& job, const shm::Lockstep& ranks, size_t row) {
  const Span own = job.piece(row * ranks.size() + ranks.rank());
  if (own.bytes == 0) return;
  for (int peer = 0; peer < ranks.size(); ++peer) {
    job.sources[peer] = input_place(job, ranks, peer, ranks.rank(), row);
  }
  std::byte* result = ranks.outbox(ranks.capacity()) + ranks.rank() * job.stride;
  std::byte* copy = job.delivers && !job.streams ? job.output + own.offset : nullptr;
  reduce_sources(job, ranks, result, job.input + own.offset, own.bytes, copy);
  if (job.delivers && !copy) deliver(job, own.offset, result, own.bytes);
}

void consume_split(const Job& job, const shm::Lockstep& ranks, size_t row) {
  reduce_own_piece(job, ranks, row);
  for (int peer = 0; peer < ranks.size(); ++peer) {
    if (peer == ranks.rank()) continue;
    const Span result =
        job.delivers && row != 0 ? job.piece((row - 1) * ranks.size() + peer) : Span{};
    deliver_and_fetch(job, result, ranks.inbox(peer, ranks.capacity()) + peer * job.stride,
                      job.piece((row + 1) * ranks.size() + peer),
                      input_place(job, ranks, ranks.rank(), peer, row + 1));
  }
}

Plan plan_split(size_t bytes, const shm::Lockstep& ranks) {
  const size_t size = ranks.size();
  const auto share = [&](size_t rows) {
    return pieces_in(bytes, rows * size * shm::kLine) * shm::kLine;
  };
  const size_t rows = size == 2 || share(1) < kTwoRowsFrom ? 1 : 2;
  const size_t stride = std::min({share(rows), kSplitStride, share_of(ranks)});
  return {stride, pieces_in(bytes, size * stride) + 1, stage_split, consume_split};
}

}  // namespace

Plan plan_all_reduce(size_t bytes, const shm::Lockstep& ranks) {
  if (!suits_direct(bytes, ranks.size())) return plan_split(bytes, ranks);
  return {kDirectStride, pieces_in(bytes, kDirectStride), stage_piece, consume_direct};
}

Plan plan_reduce(size_t bytes, const shm::Lockstep& ranks) {
  // With few ranks the root reads no more by itself than it would in a split.
  if (ranks.size() > 3 && bytes > kDirectTotal) return plan_split(bytes, ranks);
  return {kDirectStride, pieces_in(bytes, kDirectStride), stage_unless_root, consume_direct};
}

}  // namespace stateless::collectives
