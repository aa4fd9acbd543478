// What a communicator and the child that it is making share. The parent's ranks gather each other's
// entries, and the child then goes through an ordinary init with its first rank's id.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "communicator/unique_id.h"
#include "shm/segment.h"

namespace stateless {

// A rank's place in a communicator that has yet to form.
struct Seat {
  UniqueId id;
  int rank;
  int size;
};

class Split {
 public:
  Split(const std::shared_ptr<shm::Segment>& parent, int color, int key);

  // For the parent: the collective to run, and its two outcomes.
  Request request();
  void gathered();
  void failed(const Fault& fault) { fault_ = fault; }

  // For the child. Empty until the entries are gathered; throws a Fault if they never will be.
  std::optional<Seat> seat() const;
  // Throws a Fault if one of the child's ranks has left the parent. The child's own memory cannot
  // show that, as long as some rank has not attached to it.
  void check_siblings(os::Time now);

 private:
  struct Entry {
    int32_t color;
    int32_t key;
    UniqueId id;
  };

  const std::weak_ptr<shm::Segment> parent_;
  const int rank_;
  std::vector<Entry> entries_;
  std::vector<int> siblings_;  // the child's ranks, as the parent numbers them
  std::optional<Fault> fault_;
  os::Time next_check_;
};

}  // namespace stateless
