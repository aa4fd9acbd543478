// A communicator's shared memory: what lies where, and which ranks are still attached to it.
//
//   Header | a Member for each rank | two buffers for each rank
//
// It starts as zeroes, which is a valid state for everything in it.
#pragma once

#include <atomic>
#include <vector>

#include "os/cpus.h"
#include "os/shared_file.h"
#include "shm/call.h"
#include "shm/fault.h"

namespace stateless::shm {

// Raise it with any change to the layout, the init messages or an algorithm's steps.
constexpr uint32_t kProtocolVersion = 1;

// Two cache lines on x86, whose prefetcher fetches pairs, and one on some Arm cores.
constexpr size_t kLine = 128;

// One rank's post for one step. The step number, the call and the first 32 bytes of a small
// payload arrive in a single cache line.
struct alignas(kLine) Mailbox {
  std::atomic<uint64_t> step;
  Call call;
  alignas(32) std::byte payload[192];
  Label label;  // meaningful only if call.labelled
};

struct Member {
  Mailbox mailboxes[2];        // by the step's parity
  std::atomic<bool> admitted;  // its lock has been taken, so a free lock means that it has gone
  std::atomic<int32_t> cpu;    // where it last posted from; only a hint
  os::CpuSet cpus;             // written before its first post
  Fault fault;                 // written before it becomes the accuser, and never afterwards
};

struct Header {
  // Read in every step, and written only when the communicator ends.
  alignas(kLine) std::atomic<int32_t> accuser;  // 1 + the first rank to report a fault
  std::atomic<uint64_t> first_failed_step;      // 0 until it is decided
  std::atomic<bool> someone_left;

  // Written only by ranks that have given up spinning, and by those that wake them.
  alignas(kLine) std::atomic<uint32_t> sleepers;
  std::atomic<uint32_t> bell;  // the futex
  std::atomic<uint32_t> probes;
};

static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not be shared");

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

  // Makes another rank's ticket. From now on that rank counts as gone once the ticket is closed.
  Ticket admit(int rank);
  std::vector<int> gone_ranks() const;
  void wake_sleepers() const noexcept;

  int rank() const { return rank_; }
  int size() const { return size_; }
  size_t buffer_bytes() const { return buffer_bytes_; }
  Header& header() const { return *header_; }
  Member& member(int rank) const { return members_[rank]; }
  Mailbox& mailbox(int rank, uint64_t step) const { return members_[rank].mailboxes[step & 1]; }
  std::byte* buffer(int rank, uint64_t step) const {
    return buffers_ + (2 * rank + (step & 1)) * buffer_bytes_;
  }

 private:
  const Ticket ticket_;
  const int rank_;
  const int size_;
  const size_t buffer_bytes_;
  const os::Mapping mapping_;
  Header* const header_;
  Member* const members_;
  std::byte* const buffers_;
};

}  // namespace stateless::shm
