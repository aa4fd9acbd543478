#include "communicator/agenda.h"

#include <algorithm>
#include <utility>

namespace stateless {

Agenda::Agenda(shm::Segment& segment, kernels::Level level)
    : ranks_(segment), runner_(ranks_, level), exchange_(segment), batches_(segment, runner_) {}

void Agenda::add(Request&& request) {
  const Call call = request.call;
  (is_transfer(call.operation) ? transfers_ : collectives_).push_back(std::move(request));
  if (is_transfer(call.operation) && call.root == ranks_.rank()) {
    own_sends_ += call.operation == Operation::kSend ? 1 : -1;
  }
}

void Agenda::add(std::shared_ptr<Split> split) {
  splits_.push_back(std::move(split));
  add(splits_.back()->request());
}

void Agenda::drop(const Fault& reason) {
  fail_splits(reason);
  splits_.clear();
  batches_.drop();
  clear();
}

void Agenda::fail_splits(const Fault& reason) {
  for (const auto& split : splits_) split->failed(reason);
}

void Agenda::clear() {
  collectives_.clear();
  transfers_.clear();
  current_ = 0;
  own_sends_ = 0;
}

void Agenda::launch() {
  if (!transfers_.empty()) exchange_.start(transfers_);
  if (!collectives_.empty()) runner_.start(collectives_[0]);
}

bool Agenda::step() {
  if (batches_.running()) return batches_.step();
  bool worked = runner_.running() && step_collectives();
  if (exchange_.running()) worked |= exchange_.step();
  if (running()) return worked;
  if (!empty()) clear();
  return true;
}

bool Agenda::step_collectives() {
  if (!runner_.step()) return false;
  if (runner_.running() || collectives_.empty()) return true;
  if (collectives_[current_].call.operation == Operation::kSplit) {
    splits_.front()->gathered();
    splits_.erase(splits_.begin());
  }
  if (++current_ < collectives_.size()) runner_.start(collectives_[current_]);
  return true;
}

void Agenda::inspect() {
  if (runner_.running()) ranks_.inspect();
  exchange_.inspect();
  batches_.inspect();
}

std::vector<int> Agenda::awaited_ranks() const {
  std::vector<int> peers =
      batches_.running() ? batches_.awaited_ranks() : exchange_.awaited_ranks();
  if (runner_.running()) {
    for (const int peer : ranks_.missing_ranks()) peers.push_back(peer);
  }
  std::sort(peers.begin(), peers.end());
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  return peers;
}

int Agenda::first_awaited() const {
  if (runner_.running()) return ranks_.first_missing();
  return batches_.running() ? batches_.first_awaited() : exchange_.first_awaited();
}

}  // namespace stateless
