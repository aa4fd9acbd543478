#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

// With one rank, every collective is a copy.
Plan plan_alone(size_t bytes) {
  constexpr size_t kStride = 32 << 20;  // long enough for memcpy's fastest path
  return {kStride, pieces_in(bytes, kStride), [](const Job&, const shm::Lockstep&, size_t) {},
          [](const Job& job, const shm::Lockstep&, size_t step) {
            const Span piece = job.piece(step);
            copy_bytes(job.output + piece.offset, job.input + piece.offset, piece.bytes);
          }};
}

Plan plan_for(const Call& call, size_t bytes, const shm::Lockstep& ranks) {
  if (ranks.size() == 1) return plan_alone(bytes);
  switch (call.operation) {
    case Operation::kAllReduce:
      return plan_all_reduce(bytes, call.dtype, ranks);
    case Operation::kBroadcast:
      return plan_broadcast(bytes, ranks);
    case Operation::kAllGather:
      return plan_all_gather(bytes, ranks);
    case Operation::kReduceScatter:
      return plan_reduce_scatter(bytes, ranks);
    case Operation::kInit:
      break;
  }
  return plan_alone(0);  // one step that moves nothing
}

bool worth_streaming(const Call& call, size_t bytes, int size, bool in_place) {
  // An in-place all-reduce has just read what it overwrites, so that is in the cache already.
  if (call.operation == Operation::kAllReduce && in_place) return false;
  return bytes * (call.operation == Operation::kAllGather ? size : 1) >= kStreamingBytes;
}

}  // namespace

Runner::Runner(shm::Lockstep& ranks, kernels::Level level)
    : ranks_(ranks), level_(level), sources_(ranks.size()) {}

void Runner::start(const Call& call, const Label& label, const void* input, void* output) {
  const size_t bytes = call.count * size_of(call.dtype);
  call_ = call;
  if (call.labelled) label_ = label;
  plan_ = plan_for(call, bytes, ranks_);
  job_ = {static_cast<const std::byte*>(input),
          static_cast<std::byte*>(output),
          bytes,
          call.root,
          level_.find(call.dtype, call.op),
          sources_.data(),
          plan_.stride,
          worth_streaming(call, bytes, ranks_.size(), input == output)};
  step_ = 0;
  plan_.stage(job_, ranks_, step_);
  ranks_.post(call_, label_);
}

bool Runner::advance(os::TimeSlice& slice) {
  while (ranks_.wait(slice)) {
    plan_.consume(job_, ranks_, step_);
    if (++step_ == plan_.steps) return true;
    plan_.stage(job_, ranks_, step_);
    ranks_.post(call_, label_);
    if (slice.over()) break;
  }
  return false;
}

void reduce_posts(const Job& job, const shm::Lockstep& ranks, std::byte* to, const std::byte* own,
                  size_t posted, Span within) {
  for (int peer = 0; peer < ranks.size(); ++peer) {
    job.sources[peer] = ranks.inbox(peer, posted) + within.offset;
  }
  job.sources[ranks.rank()] = own;
  kernels::reduce(job.kernel, to, job.sources, ranks.size(), within.bytes);
}

void stage_piece(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  copy_bytes(ranks.outbox(piece.bytes), job.input + piece.offset, piece.bytes);
}

}  // namespace stateless::collectives
