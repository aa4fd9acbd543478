// The protocol under every collective: ranks go through numbered steps together.
//
// In a step each rank fills its outbox, posts, waits until all have posted, and reads their
// inboxes. Two sets of boxes are enough and no acknowledgement is needed: a rank posts step s only
// after it has read step s - 1, so once all have posted s, the boxes of s - 1 are free for s + 1.
//
// A core that reads what another wrote usually takes the cache line with it, and can then overwrite
// it for nothing, while the first would have to fetch it back. So with two ranks, each one's outbox
// is the very buffer that it has just read, and whatever it needs from there it must read first.
// Likewise each posts in the mailbox that the other used two steps before.
//
// Ranks also agree on the step at which a fault takes effect. After a fault is reported, the first
// rank to try records the lowest step that someone has yet to post. That step and later ones fail
// everywhere, and earlier ones complete everywhere. A rank that passed a step without seeing the
// report saw all its posts before the report was made, so the recorded step lies beyond it.
//
// That argument and the wake-ups both rely on one order of all atomic operations, so all of them
// are sequentially consistent.
#pragma once

#include <optional>
#include <vector>

#include "shm/segment.h"

namespace stateless::shm {

class Lockstep {
 public:
  explicit Lockstep(Segment& segment) : segment_(segment) {}

  int rank() const { return segment_.rank(); }
  int size() const { return segment_.size(); }

  // The most that a rank can post in a step.
  size_t capacity() const { return segment_.buffer_bytes(); }
  // Where this rank's next post goes, and where a peer's post for the current step is. Writer and
  // reader must give the same `bytes`, since small posts travel in the mailbox itself.
  std::byte* outbox(size_t bytes) const { return box(rank(), step_ + 1, bytes); }
  const std::byte* inbox(int peer, size_t bytes) const { return box(peer, step_, bytes); }
  // For an algorithm that shares out the buffers by rules of its own, once the ranks have agreed.
  uint64_t step() const { return step_; }
  std::byte* buffer(int owner, uint64_t step) const { return segment_.buffer(owner, step); }

  // Begins the next step.
  void post(const Call& call, const std::string& text);
  // Whether every rank has posted the same call. Throws the communicator's Fault if this step can
  // never complete.
  bool ready();
  // The slower checks, for a step that is taking long. What they find is reported.
  void inspect();
  // Reports a mismatch in this step or the next, if one can be seen.
  void report_mismatch();

  // The ranks that have not posted the current step, and after ready() said no, the first of them.
  std::vector<int> missing_ranks() const;
  int first_missing() const { return posted_; }

 private:
  std::byte* box(int owner, uint64_t step, size_t bytes) const {
    return bytes <= sizeof(Mailbox::payload) ? segment_.mailbox(owner, step).payload
                                             : segment_.buffer(owner, step);
  }
  bool has_posted(int peer, uint64_t step) const {
    return segment_.mailbox(peer, step).step == step;
  }

  bool all_posted();
  std::optional<Fault> find_mismatch(uint64_t step) const;

  Segment& segment_;
  uint64_t step_ = 0;
  Call call_;
  int posted_ = 0;      // ranks below this one are known to have posted the step
  bool agreed_ = true;  // and they all made our call
};

}  // namespace stateless::shm
