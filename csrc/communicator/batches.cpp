#include "communicator/batches.h"

#include <set>
#include <utility>

namespace stateless {
namespace {

int lane_of(const Request& request) {
  const Call& call = request.call;
  return is_transfer(call.operation) ? 2 * call.root + (call.operation == Operation::kRecv) : -1;
}

}  // namespace

const char* Batches::obstacle(const std::vector<Request>& calls) const {
  std::set<int> taken;
  for (const Batch& batch : batches_) {
    if (!batch.collectives.empty()) taken.insert(lane_of(batch.collectives[0]));
    for (const Request& request : batch.transfers) taken.insert(lane_of(request));
  }
  const int own_sends = 2 * segment_.rank();
  ptrdiff_t unpaired = 0;
  for (const Request& request : calls) {
    const int lane = lane_of(request);
    if (taken.count(lane)) return "an unfinished batch has collectives too, or the same channel";
    unpaired += (lane == own_sends) - (lane == own_sends + 1);
  }
  return unpaired ? "a batch's sends to this rank and receives from it must be equal in number"
                  : nullptr;
}

void Batches::start(std::vector<Request> calls, int* done) {
  Batch& batch = batches_.emplace_back(segment_, done);
  for (Request& request : calls) {
    auto& list = is_transfer(request.call.operation) ? batch.transfers : batch.collectives;
    list.push_back(std::move(request));
  }
  if (!batch.transfers.empty()) batch.exchange.start(batch.transfers);
  if (batch.has_collectives_left()) runner_.start(batch.collectives[0]);
}

bool Batches::step() {
  bool worked = false;
  for (auto batch = batches_.begin(); batch != batches_.end();) {
    worked |= step(*batch);
    if (batch->has_collectives_left() || batch->exchange.running()) {
      ++batch;
      continue;
    }
    *batch->done = 1;
    batch = batches_.erase(batch);
    woken_ = true;
  }
  return worked || woken_;
}

bool Batches::step(Batch& batch) {
  const bool worked = batch.has_collectives_left() && runner_.step();
  if (worked && !runner_.running() && ++batch.current < batch.collectives.size()) {
    runner_.start(batch.collectives[batch.current]);
  }
  return (batch.exchange.running() && batch.exchange.step()) || worked;
}

void Batches::inspect() {
  for (Batch& batch : batches_) batch.exchange.inspect();
}

std::vector<int> Batches::awaited_ranks() const {
  std::vector<int> peers;
  for (const Batch& batch : batches_) {
    for (const int peer : batch.exchange.awaited_ranks()) peers.push_back(peer);
  }
  return peers;
}

}  // namespace stateless
