// One rank's attachment to a communicator's shared memory: where things lie in it, which ranks are
// still there, the fault that they share, and how they wake each other.
//
// Each rank holds a lock on one byte of the file, which the kernel releases when the rank dies.
// Waiting ranks test these locks, so no process id is involved. The first fault is permanent.
#pragma once

#include <vector>

#include "os/shared_file.h"
#include "os/wait.h"
#include "shm/layout.h"

namespace stateless::shm {

// What a rank needs to attach.
struct Ticket {
  os::Descriptor file;  // holds the rank's lock
  os::Token key;
};

class Segment {
 public:
  // Makes new memory, and returns rank 0's ticket.
  static Ticket create(int size);

  Segment(Ticket ticket, int rank, int size);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t buffer_bytes() const { return buffer_bytes_; }
  size_t ring_bytes() const { return ring_bytes_; }
  Header& header() const { return *header_; }
  Member& member(int rank) const { return members_[rank]; }
  // Two ranks trade mailboxes and buffers as they go. See lockstep.h.
  Mailbox& mailbox(int rank, uint64_t step) const {
    return members_[size_ == 2 ? rank ^ (step >> 1 & 1) : rank].mailboxes[step & 1];
  }
  std::byte* buffer(int rank, uint64_t step) const {
    const size_t index = size_ == 2 ? 2 * ((rank ^ step) & 1) : 2 * rank + (step & 1);
    return buffers_ + index * buffer_bytes_;
  }
  Channel& channel(int from, int to) const {
    const size_t index = from * size_ + to;
    return *reinterpret_cast<Channel*>(channels_ + index * (sizeof(Channel) + ring_bytes_));
  }

  // Makes another rank's ticket. From now on that rank counts as gone once the ticket is closed.
  Ticket admit(int rank);
  // These two ask the kernel.
  bool is_gone(int peer) const;
  std::vector<int> gone_ranks() const;
  void mark_left(int rank) const noexcept;
  // Looks for deaths if it is time to, and marks them for all to see. Returns when to call again.
  os::Time probe(os::Time now);

  // Tells peers where this rank runs, so that they do not spin while it waits for their core.
  void note_cpu();
  bool shares_cpu_with(int peer) const { return member(peer).cpu == cpu_; }

  // Breaks the communicator for every rank, unless it is already broken. With two faults, the first
  // call to fail chooses for everyone: `if_all_needed` if it is a collective.
  void report(const Fault& fault) { report(fault, fault); }
  void report(const Fault& fault, const Fault& if_all_needed);
  bool faulted() const { return header_->accuser != 0; }
  // These two only after a fault has been reported.
  const Fault& fault(bool needs_all) const;
  uint64_t first_failed_step() const;

  // A waker makes its change and then looks for sleepers. See Sleeper.
  void wake(int peer) const {
    if (member(peer).asleep && member(peer).asleep.exchange(false)) ring_bell(mask_of(peer));
  }
  void wake_all() const noexcept {
    if (header_->sleepers != 0) ring_bell(~0u);
  }

 private:
  friend class Sleeper;
  static uint32_t mask_of(int rank) { return 1u << rank % 32; }
  void ring_bell(uint32_t mask) const noexcept;

  const Ticket ticket_;
  const int rank_;
  const int size_;
  const size_t buffer_bytes_;
  const size_t ring_bytes_;
  const os::Mapping mapping_;
  Header* const header_;
  Member* const members_;
  std::byte* const buffers_;
  std::byte* const channels_;

  int cpu_ = -1;
  uint32_t probes_seen_ = 0;
  os::Time next_probe_;
};

// Asks to be woken for as long as it lives. Make one, look for changes, and then sleep on its bell.
class Sleeper {
 public:
  // The bell is read first, since a waker that clears `asleep` must ring after that reading.
  explicit Sleeper(const Segment& segment)
      : segment_(segment),
        bell_{&segment.header().bell, segment.header().bell, Segment::mask_of(segment.rank())} {
    ++segment.header().sleepers;
    segment.member(segment.rank()).asleep = true;
  }
  Sleeper(const Sleeper&) = delete;
  Sleeper& operator=(const Sleeper&) = delete;
  ~Sleeper() {
    segment_.member(segment_.rank()).asleep = false;
    --segment_.header().sleepers;
  }

  const os::Bell& bell() const { return bell_; }

 private:
  const Segment& segment_;
  const os::Bell bell_;
};

}  // namespace stateless::shm
