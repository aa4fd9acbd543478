// What lies in a communicator's shared memory:
//
//   Header | a Member for each rank | two buffers for each rank | a Channel for each ordered pair
//
// It starts as zeroes, which is a valid state for everything in it.
#pragma once

#include <atomic>

#include "os/cpus.h"
#include "shm/call.h"
#include "shm/fault.h"

namespace stateless::shm {

// Raise it with any change to the layout, the init messages or an algorithm's steps.
constexpr uint32_t kProtocolVersion = 5;

// Two cache lines on x86, whose prefetcher fetches pairs, and one on some Arm cores.
constexpr size_t kLine = 128;

// Up to this much data travels inside a post.
constexpr size_t kInlineBytes = 192;

// One rank's post for one step. The step number, the call and the first 32 bytes of a small
// payload arrive in a single cache line.
template <size_t kLongestText>
struct alignas(kLine) Post {
  std::atomic<uint64_t> step;
  Call call;
  alignas(32) std::byte payload[kInlineBytes];
  char text[kLongestText + 1];  // meaningful only if call.has_text
};
using Mailbox = Post<kLongestDescription>;  // for a collective
using Envelope = Post<kLongestLabel>;       // for a transfer, whose number is the step

struct Member {
  Mailbox mailboxes[2];        // by the step's parity; see Segment::mailbox for whose they are
  std::atomic<bool> admitted;  // its lock has been taken, so a free lock means that it has gone
  std::atomic<bool> left;      // someone has seen that it has gone
  std::atomic<bool> asleep;
  std::atomic<int32_t> cpu;  // where it last posted from; only a hint
  os::CpuSet cpus;           // written before its first post
  // Written before it becomes the accuser, and never afterwards. See Segment::report.
  Fault faults[2];
};

struct Header {
  // Read in every step, and written only when the communicator ends.
  alignas(kLine) std::atomic<int32_t> accuser;  // 1 + the first rank to report a fault
  std::atomic<int32_t> chosen_fault;            // 1 + an index into the accuser's faults
  std::atomic<uint64_t> first_failed_step;      // 0 until it is decided
  std::atomic<bool> someone_left;

  // Written only by ranks that have given up spinning, and by those that wake them.
  alignas(kLine) std::atomic<uint32_t> sleepers;
  std::atomic<uint32_t> bell;  // the futex
  std::atomic<uint32_t> probes;
};

// Carries transfers one way between two ranks. Its ring of data follows it in memory.
struct Channel {
  // Written by one rank only.
  struct End {
    Envelope envelopes[2];                          // by the transfer's parity
    alignas(kLine) std::atomic<uint64_t> position;  // bytes ever put into the ring, or taken out
    alignas(kLine) uint64_t transfers;              // how many it has posted
  };

  End sender;
  End receiver;
  std::atomic<uint64_t> first_failed;  // 0 until it is decided

  std::byte* ring() { return reinterpret_cast<std::byte*>(this + 1); }
};

static_assert(std::atomic<uint64_t>::is_always_lock_free, "a lock would not be shared");

}  // namespace stateless::shm
