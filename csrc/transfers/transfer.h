// One send or receive between two ranks, over the channel from the one to the other.
//
// Both ends number their transfers, post an envelope for each, and compare it with the other's. Two
// envelopes each are enough: an end posts k + 1 only after it has seen the other's k, and the other
// was then done with k - 1. Small data travels in the envelope. The rest streams through the ring,
// which the sender fills at once and the receiver drains only after the envelopes have matched.
//
// A transfer is deliverable once they match and all its data is in shared memory. The send ends
// there. After a fault is reported, the first end to see it records whether its current transfer
// is deliverable, and both abide by that. An end that finished without seeing the report had found
// the transfer deliverable before the report was made, so the record cannot contradict it.
#pragma once

#include <optional>

#include "shm/segment.h"

namespace stateless::transfers {

// Whether a send and a receive fit together.
bool fits(const Call& a, const char* a_text, const Call& b, const char* b_text);

class Transfer {
 public:
  // The channel's earlier transfers must be done before the first call to step().
  Transfer(shm::Segment& segment, const Request& request);

  // Does a bounded amount of work, and says whether there was any. Throws the communicator's Fault
  // if the transfer can never complete, or a mismatch that has yet to be reported.
  bool step();
  bool done() const { return matched_ && moved_ == ring_total_; }

  int peer() const { return request_->call.root; }
  // Whether it has begun, and can go no further without the peer.
  bool stuck() const;
  std::optional<Fault> find_mismatch() const;

 private:
  shm::Channel::End& ours() const { return sends_ ? channel_->sender : channel_->receiver; }
  shm::Channel::End& theirs() const { return sends_ ? channel_->receiver : channel_->sender; }
  shm::Envelope& envelope(shm::Channel::End& end) const { return end.envelopes[number_ & 1]; }
  bool peer_has_posted() const { return envelope(theirs()).step == number_; }

  void post();
  bool match();
  size_t movable() const;
  bool move_piece();
  bool survives_fault() const;

  shm::Segment* segment_;
  const Request* request_;
  bool sends_;
  shm::Channel* channel_;
  size_t bytes_;
  size_t ring_total_;  // what it takes up in the ring, in whole lines

  uint64_t number_ = 0;  // 0 until it is posted
  uint64_t start_ = 0;   // its position in the ring
  size_t moved_ = 0;
  bool matched_ = false;
};

}  // namespace stateless::transfers
