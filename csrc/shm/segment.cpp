#include "shm/segment.h"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace stateless::shm {
namespace {

constexpr size_t kLargestPage = 64 << 10;
constexpr os::Duration kProbeInterval = std::chrono::milliseconds(50);

// Small enough to stay in cache, and growing with the ranks because reductions split it among them.
constexpr size_t buffer_bytes_for(int size) { return std::min<size_t>(size, 8) * (128 << 10); }

// Every pair has a ring of its own, so that a slow receiver holds up nobody else.
constexpr size_t ring_bytes_for(int size) {
  constexpr size_t kForEachSender = 5888 << 10;
  return std::min<size_t>(512 << 10, kForEachSender / size / kLine * kLine - sizeof(Channel));
}

constexpr size_t control_bytes(int size) {
  const size_t bytes = sizeof(Header) + size * sizeof(Member);
  return (bytes + kLargestPage - 1) / kLargestPage * kLargestPage;
}

constexpr size_t total_bytes(int size) {
  const size_t channels = size * (sizeof(Channel) + ring_bytes_for(size));
  return control_bytes(size) + size * (2 * buffer_bytes_for(size) + channels);
}

constexpr bool every_size_fits() {
  for (size_t size = 1; size <= kMaxRanks; ++size) {
    if (ring_bytes_for(size) < 4096 || total_bytes(size) > size * (8 << 20)) return false;
  }
  return true;
}
static_assert(every_size_fits());

}  // namespace

Ticket Segment::create(int size) {
  return {os::open_locked(os::create_shared_file(total_bytes(size)), 0), os::random_token()};
}

Segment::Segment(Ticket ticket, int rank, int size)
    : ticket_(std::move(ticket)),
      rank_(rank),
      size_(size),
      buffer_bytes_(buffer_bytes_for(size)),
      ring_bytes_(ring_bytes_for(size)),
      mapping_(ticket_.file, total_bytes(size), ticket_.key),
      header_(reinterpret_cast<Header*>(mapping_.data())),
      members_(reinterpret_cast<Member*>(header_ + 1)),
      buffers_(mapping_.data() + control_bytes(size)),
      channels_(buffers_ + 2 * buffer_bytes_ * size),
      next_probe_(os::Clock::now() + kProbeInterval) {
  member(rank).admitted = true;
  member(rank).cpus = os::allowed_cpus();
  if (size > 1) mapping_.prefault(buffer(rank, 0) - mapping_.data(), 2 * buffer_bytes_);
}

Segment::~Segment() {
  if (!ticket_.file) return;  // a forked child has neither the lock nor the memory
  // Closing would not be enough: a mapping that other threads still use can keep the file open.
  os::unlock(ticket_.file);
  mark_left(rank_);
}

Ticket Segment::admit(int rank) {
  Ticket ticket{os::open_locked(ticket_.file, rank), ticket_.key};
  member(rank).admitted = true;
  return ticket;
}

bool Segment::is_gone(int peer) const {
  if (peer == rank_ || !member(peer).admitted) return false;
  return member(peer).left || !os::is_locked(ticket_.file, peer);
}

std::vector<int> Segment::gone_ranks() const {
  std::vector<int> gone;
  for (int peer = 0; peer < size_; ++peer) {
    if (is_gone(peer)) gone.push_back(peer);
  }
  return gone;
}

// A probe costs a system call for each peer, so a rank skips its turn if another has probed since
// its last.
os::Time Segment::probe(os::Time now) {
  if (now < next_probe_) return next_probe_;
  const bool due = header_->probes == probes_seen_;
  probes_seen_ = due ? ++header_->probes : header_->probes.load();
  for (int peer = 0; due && peer < size_; ++peer) {
    if (!member(peer).left && is_gone(peer)) mark_left(peer);
  }
  return next_probe_ = now + kProbeInterval;
}

// In this order, so that if the caller dies halfway, a later probe does it again.
void Segment::mark_left(int rank) const noexcept {
  header_->someone_left = true;
  member(rank).left = true;
  wake_all();
}

void Segment::note_cpu() {
  // Written only on a change, so that peers keep it in their caches.
  if (const int cpu = ::sched_getcpu(); cpu != cpu_) member(rank_).cpu = cpu_ = cpu;
}

void Segment::report(const Fault& fault, const Fault& if_all_needed) {
  if (faulted()) return;
  member(rank_).faults[0] = fault;
  member(rank_).faults[1] = if_all_needed;
  int32_t nobody = 0;
  header_->accuser.compare_exchange_strong(nobody, rank_ + 1);
  first_failed_step();  // decided now, so that a rank which arrives later cannot complete the step
  wake_all();
}

const Fault& Segment::fault(bool needs_all) const {
  int32_t undecided = 0;
  header_->chosen_fault.compare_exchange_strong(undecided, needs_all ? 2 : 1);
  return member(header_->accuser - 1).faults[header_->chosen_fault - 1];
}

// Any rank may decide, as the accuser could die first. lockstep.h says why the result is safe.
uint64_t Segment::first_failed_step() const {
  std::atomic<uint64_t>& shared = header_->first_failed_step;
  uint64_t decided = shared;
  if (decided != 0) return decided;
  // All have posted a step once every mailbox of its parity has reached it, whoever wrote which.
  uint64_t reached_by_all = 0;
  for (const int parity : {0, 1}) {
    uint64_t lowest = UINT64_MAX;
    for (int peer = 0; peer < size_; ++peer) {
      lowest = std::min(lowest, member(peer).mailboxes[parity].step.load());
    }
    reached_by_all = std::max(reached_by_all, lowest);
  }
  shared.compare_exchange_strong(decided, reached_by_all + 1);
  return shared;
}

void Segment::ring_bell(uint32_t mask) const noexcept {
  ++header_->bell;
  os::futex_wake(header_->bell, mask);
}

}  // namespace stateless::shm
