#include "shm/segment.h"

#include <algorithm>
#include <utility>

#include "os/wait.h"

namespace stateless::shm {
namespace {

constexpr size_t kLargestPage = 64 << 10;

// Small enough to stay in cache, and growing with the ranks because reductions split it among them.
size_t buffer_bytes_for(int size) { return std::min<size_t>(size, 8) * (128 << 10); }

size_t control_bytes(int size) {
  const size_t bytes = sizeof(Header) + size * sizeof(Member);
  return (bytes + kLargestPage - 1) / kLargestPage * kLargestPage;
}

size_t total_bytes(int size) { return control_bytes(size) + 2 * buffer_bytes_for(size) * size; }

}  // namespace

Ticket Segment::create(int size) {
  return {os::open_locked(os::create_shared_file(total_bytes(size)), 0), os::random_token()};
}

Segment::Segment(Ticket ticket, int rank, int size)
    : ticket_(std::move(ticket)),
      rank_(rank),
      size_(size),
      buffer_bytes_(buffer_bytes_for(size)),
      mapping_(ticket_.file, total_bytes(size), ticket_.key),
      header_(reinterpret_cast<Header*>(mapping_.data())),
      members_(reinterpret_cast<Member*>(header_ + 1)),
      buffers_(mapping_.data() + control_bytes(size)) {
  member(rank).admitted = true;
  member(rank).cpus = os::allowed_cpus();
  if (size > 1) mapping_.prefault(buffer(rank, 0) - mapping_.data(), 2 * buffer_bytes_);
}

Segment::~Segment() {
  if (!ticket_.file) return;  // a forked child has neither the lock nor the memory
  // Closing would not be enough: a mapping that other threads still use can keep the file open.
  os::unlock(ticket_.file);
  header_->someone_left = true;
  wake_sleepers();
}

Ticket Segment::admit(int rank) {
  Ticket ticket{os::open_locked(ticket_.file, rank), ticket_.key};
  member(rank).admitted = true;
  return ticket;
}

std::vector<int> Segment::gone_ranks() const {
  std::vector<int> gone;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_ && member(peer).admitted && !os::is_locked(ticket_.file, peer)) {
      gone.push_back(peer);
    }
  }
  return gone;
}

void Segment::wake_sleepers() const noexcept {
  if (header_->sleepers == 0) return;
  ++header_->bell;
  os::futex_wake_all(header_->bell);
}

}  // namespace stateless::shm
