#include "transfers/exchange.h"

#include <algorithm>
#include <utility>

namespace stateless::transfers {

void Exchange::start(const std::vector<Request>& requests) {
  if (segment_.faulted()) throw segment_.fault(/*needs_all=*/false);
  // Peers are taken from this rank upward, so that ranks do not all begin with the same one.
  const auto lane_of = [&](const Request* request) {
    const int ahead = request->call.root - segment_.rank();
    return 2 * (ahead < 0 ? ahead + segment_.size() : ahead) +
           (request->call.operation == Operation::kRecv);
  };
  sorted_.clear();
  for (const Request& request : requests) sorted_.push_back(&request);
  std::sort(sorted_.begin(), sorted_.end(), [&](const Request* a, const Request* b) {
    return std::pair(lane_of(a), a) < std::pair(lane_of(b), b);
  });

  size_t own = 0;
  while (own < sorted_.size() && sorted_[own]->call.root == segment_.rank()) ++own;
  pair_up(own);
  for (size_t i = own; i < sorted_.size(); ++i) {
    if (i > own && lane_of(sorted_[i]) == lane_of(sorted_[i - 1])) {
      ++lanes_.back().end;
    } else {
      lanes_.push_back({Transfer(segment_, *sorted_[i]), i + 1, i + 1});
    }
  }
}

// `sorted_` begins with this rank's sends to itself, and then has as many receives.
void Exchange::pair_up(size_t own_transfers) {
  copies_.clear();
  next_copy_ = 0;
  for (size_t i = 0; i < own_transfers / 2; ++i) {
    const Request& send = *sorted_[i];
    const Request& recv = *sorted_[own_transfers / 2 + i];
    if (!fits(send.call, send.text.c_str(), recv.call, recv.text.c_str())) {
      throw Fault::mismatch(segment_.rank(), describe(send.call, send.text.c_str()),
                            segment_.rank(), describe(recv.call, recv.text.c_str()));
    }
    if (send.call.count != 0 && send.input != recv.output) {
      copies_.push_back({recv.output, send.input, send.call.count * size_of(send.call.dtype)});
    }
  }
}

bool Exchange::step() {
  bool worked = false;
  for (size_t i = 0; i < lanes_.size();) {
    Lane& lane = lanes_[i];
    worked |= lane.current.step();
    if (!lane.current.done()) {
      ++i;
    } else if (lane.next < lane.end) {
      lane.current = Transfer(segment_, *sorted_[lane.next++]);
      ++i;
    } else {
      lane = lanes_.back();
      lanes_.pop_back();
    }
  }
  // Nobody waits for a copy, so it fills the time in which this rank would wait for others.
  return worked || step_copies();
}

bool Exchange::step_copies() {
  if (next_copy_ == copies_.size()) return false;
  Copy& copy = copies_[next_copy_];
  const size_t piece = std::min<size_t>(copy.bytes, lanes_.empty() ? 32 << 20 : 64 << 10);
  std::memmove(copy.to, copy.from, piece);
  copy = {copy.to + piece, copy.from + piece, copy.bytes - piece};
  if (copy.bytes == 0) ++next_copy_;
  return true;
}

void Exchange::inspect() {
  std::vector<int> lost;
  for (const Lane& lane : lanes_) {
    const Transfer& transfer = lane.current;
    if (const auto mismatch = transfer.find_mismatch()) return segment_.report(*mismatch);
    // In this order: a peer that did its part before it left has left it all to be seen.
    if (segment_.member(transfer.peer()).left && transfer.stuck()) lost.push_back(transfer.peer());
  }
  if (lost.empty()) return;
  std::sort(lost.begin(), lost.end());
  lost.erase(std::unique(lost.begin(), lost.end()), lost.end());
  segment_.report(Fault::peers_lost(lost));
}

std::vector<int> Exchange::awaited_ranks() const {
  std::vector<int> peers;
  for (const Lane& lane : lanes_) peers.push_back(lane.current.peer());
  return peers;
}

}  // namespace stateless::transfers
