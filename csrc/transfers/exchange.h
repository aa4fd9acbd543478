// The sends and receives that a rank has under way on one communicator. Those that share a channel
// run in order, and all channels advance together.
#pragma once

#include <vector>

#include "transfers/transfer.h"

namespace stateless::transfers {

class Exchange {
 public:
  explicit Exchange(shm::Segment& segment) : segment_(segment) {}

  // The requests must stay in place until all are done, and those to and from this rank itself must
  // be equal in number. Throws like Transfer::step.
  void start(const std::vector<Request>& requests);
  // One step of every channel. Says whether any did work, and throws like Transfer::step.
  bool step();
  bool running() const { return !lanes_.empty() || next_copy_ < copies_.size(); }

  // The slower checks, for transfers that are taking long. What they find is reported.
  void inspect();
  std::vector<int> awaited_ranks() const;
  int first_awaited() const { return lanes_.empty() ? segment_.rank() : lanes_[0].current.peer(); }

 private:
  // The work of one channel. Indices are into `sorted_`.
  struct Lane {
    Transfer current;
    size_t next;
    size_t end;
  };
  // What is left of a send to this rank itself.
  struct Copy {
    std::byte* to;
    const std::byte* from;
    size_t bytes;
  };

  void pair_up(size_t own_transfers);
  bool step_copies();

  shm::Segment& segment_;
  std::vector<const Request*> sorted_;
  std::vector<Lane> lanes_;
  std::vector<Copy> copies_;
  size_t next_copy_ = 0;
};

}  // namespace stateless::transfers
