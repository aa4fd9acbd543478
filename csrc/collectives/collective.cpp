#include "collectives/collective.h"

namespace stateless::collectives {
namespace {

// With one rank, every collective is a copy.
Plan plan_alone(size_t bytes) {
  constexpr size_t kStride = 32 << 20;  // long enough for memcpy's fastest path
  return {kStride, pieces_in(bytes, kStride), [](const Job&, const shm::Lockstep&, size_t) {},
          [](const Job& job, const shm::Lockstep&, size_t step) {
            const Span piece = job.piece(step);
            fetch(job, job.output + piece.offset, piece.offset, piece.bytes);
          }};
}

Plan plan_for(const Call& call, size_t bytes, const shm::Lockstep& ranks) {
  if (ranks.size() == 1) return plan_alone(bytes);
  switch (call.operation) {
    case Operation::kAllReduce:
      return plan_all_reduce(bytes, ranks);
    case Operation::kBroadcast:
      return plan_broadcast(bytes, ranks);
    case Operation::kAllGather:
    case Operation::kSplit:
      return plan_all_gather(bytes, ranks);
    case Operation::kReduceScatter:
      return plan_reduce_scatter(bytes, ranks);
    case Operation::kReduce:
      return plan_reduce(bytes, ranks);
    case Operation::kAllToAll:
      return plan_all_to_all(bytes, ranks);
    case Operation::kGather:
      return plan_gather(bytes, ranks);
    case Operation::kScatter:
      return plan_scatter(bytes, ranks);
    default:
      return plan_alone(0);  // one step that moves nothing
  }
}

bool worth_streaming(Operation operation, size_t bytes, int size, bool in_place) {
  // An in-place reduction has just read what it overwrites, so that is in the cache already.
  if (in_place && (operation == Operation::kAllReduce || operation == Operation::kReduce)) {
    return false;
  }
  const bool from_each = operation == Operation::kAllGather || operation == Operation::kGather ||
                         operation == Operation::kAllToAll;
  return bytes * (from_each ? size : 1) >= kernels::kStreamingBytes;
}

// A few elements go faster one by one than padded out to a vector.
kernels::Kernel kernel_for(const Call& call, kernels::Level level) {
  const bool few = call.count < 4 && !is_narrow_float(call.dtype);
  return (few ? kernels::scalar_kernel : level.find)(call.dtype, call.op);
}

}  // namespace

Runner::Runner(shm::Lockstep& ranks, kernels::Level level)
    : ranks_(ranks), level_(level), sources_(ranks.size()) {}

void Runner::start(const Request& request) {
  const Call& call = request.call;
  const size_t bytes = call.count * size_of(call.dtype);
  const bool root_only =
      call.operation == Operation::kReduce || call.operation == Operation::kGather;
  if (request.factor) multiplier_.prepare(*request.factor, call.dtype, level_);
  if (call.has_text) text_ = request.text;
  plan_ = plan_for(call, bytes, ranks_);
  const bool streams =
      worth_streaming(call.operation, bytes, ranks_.size(), request.input == request.output);
  job_ = {request.input,
          request.output,
          bytes,
          call.root,
          kernel_for(call, level_),
          level_.relay(streams),
          sources_.data(),
          plan_.stride,
          ranks_.step() + 1,
          request.factor ? &multiplier_ : nullptr,
          !root_only || call.root == ranks_.rank(),
          streams};
  step_ = 0;
  plan_.stage(job_, ranks_, step_);
  call_ = call;
  ranks_.post(call, text_);
}

bool Runner::step() {
  if (!ranks_.ready()) return false;
  plan_.consume(job_, ranks_, step_);
  if (++step_ < plan_.steps) {
    plan_.stage(job_, ranks_, step_);
    ranks_.post(call_, text_);
  }
  return true;
}

void deliver_and_fetch(const Job& job, Span arriving, const std::byte* from, Span leaving,
                       std::byte* to) {
  const size_t both = job.multiplier ? 0 : std::min(arriving.bytes, leaving.bytes);
  job.relay(job.output + arriving.offset, from, to, job.input + leaving.offset, both);
  if (arriving.bytes > both)
    deliver(job, arriving.offset + both, from + both, arriving.bytes - both);
  fetch(job, to + both, leaving.offset + both, leaving.bytes - both);
}

void reduce_sources(const Job& job, const shm::Lockstep& ranks, std::byte* to, const std::byte* own,
                    size_t bytes, std::byte* copy) {
  job.sources[ranks.rank()] = job.multiplier ? job.multiplier->scaled(own, bytes) : own;
  kernels::reduce(job.kernel, to, job.sources, ranks.size(), bytes, copy);
}

void stage_piece(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  fetch(job, ranks.outbox(piece.bytes), piece.offset, piece.bytes);
}

void stage_unless_root(const Job& job, const shm::Lockstep& ranks, size_t step) {
  if (ranks.rank() != job.root) stage_piece(job, ranks, step);
}

void stage_blocks(const Job& job, const shm::Lockstep& ranks, size_t step) {
  const Span piece = job.piece(step);
  std::byte* outbox = ranks.outbox(ranks.size() * piece.bytes);
  for (int peer = 0; peer < ranks.size(); ++peer) {
    if (peer == ranks.rank()) continue;
    fetch(job, outbox + block_place(ranks.rank(), peer, piece.bytes),
          peer * job.bytes + piece.offset, piece.bytes);
  }
}

}  // namespace stateless::collectives
