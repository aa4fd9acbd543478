#include "communicator/split.h"

#include <algorithm>

namespace stateless {
namespace {

constexpr os::Duration kCheckInterval = std::chrono::milliseconds(50);

}  // namespace

Split::Split(const std::shared_ptr<shm::Segment>& parent, int color, int key)
    : parent_(parent), rank_(parent->rank()), entries_(parent->size()) {
  entries_[rank_] = {color, key, UniqueId::generate()};
}

Request Split::request() {
  Request request;
  request.call = {sizeof(Entry), 0, Operation::kSplit};
  request.input = reinterpret_cast<std::byte*>(&entries_[rank_]);
  request.output = reinterpret_cast<std::byte*>(entries_.data());
  return request;
}

void Split::gathered() {
  for (size_t rank = 0; rank < entries_.size(); ++rank) {
    if (entries_[rank].color == entries_[rank_].color) siblings_.push_back(rank);
  }
  std::stable_sort(siblings_.begin(), siblings_.end(),
                   [&](int a, int b) { return entries_[a].key < entries_[b].key; });
  next_check_ = os::Clock::now() + kCheckInterval;
}

std::optional<Seat> Split::seat() const {
  if (fault_) throw *fault_;
  if (siblings_.empty()) return std::nullopt;
  const int rank = std::find(siblings_.begin(), siblings_.end(), rank_) - siblings_.begin();
  return Seat{entries_[siblings_[0]].id, rank, static_cast<int>(siblings_.size())};
}

void Split::check_siblings(os::Time now) {
  const std::shared_ptr<shm::Segment> parent = parent_.lock();
  if (!parent || now < next_check_) return;
  next_check_ = now + kCheckInterval;
  std::vector<int> lost;
  for (size_t rank = 0; rank < siblings_.size(); ++rank) {
    if (parent->is_gone(siblings_[rank])) lost.push_back(rank);
  }
  if (!lost.empty()) throw Fault::peers_lost(lost);
}

}  // namespace stateless
