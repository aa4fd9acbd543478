// Shared memory on which a group's ranks meet, and leave small objects for each other.
//
// It knows nothing of failures. A round either completes here for every rank or is *diverted* for
// every rank, and one atomic word decides which. A diverted round is made through the server, which
// names whoever is late, dead or making another call.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string_view>

#include "os/shared_file.h"
#include "os/wait.h"

namespace stateless {

class Board {
 public:
  static constexpr int kMostRanks = 1024;
  static constexpr size_t kSlotBytes = 64 << 10;
  enum class Outcome { kPending, kComplete, kDiverted };

  static size_t bytes_for(int size);
  Board(const os::Descriptor& file, const os::Token& key, int rank, int size);

  int rank() const { return rank_; }
  int size() const { return size_; }
  // To be asked once every rank has had its turn to attach.
  bool has_everyone();

  // Begins the next round. It is diverted if there is no payload, if that does not fit, or if
  // another rank gave another call.
  Outcome arrive(std::string_view call, std::optional<std::string_view> payload);
  // Whether the round is complete. If that takes longer than `limit`, or a signal comes, it
  // diverts.
  bool wait(os::Duration limit);
  // Of a round that is complete. It stays until this rank next arrives.
  std::string_view payload_of(int rank) const;

 private:
  struct Header;
  struct Slot;

  Header& header() const;
  Slot& slot(int rank) const;
  std::atomic<uint32_t>& state() const;
  Outcome outcome_of(uint32_t word) const;
  bool shares_cpu() const;
  bool sleep(os::Time end);

  const os::Mapping mapping_;
  const int rank_, size_;
  uint32_t round_ = 0;
  int cpu_ = -1;
  os::Duration spin_time_{}, yield_time_{};
};

}  // namespace stateless
