// Why a communicator broke.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>
#include <vector>

namespace stateless {

constexpr int kMaxRanks = 1024;

enum class Cause : uint8_t {
  kPeerLost,
  kMismatch,
  kAborted,
  kRefused,  // the ranks' arguments to init do not fit together
  kSystem,
};

// Plain data, because it crosses sockets and shared memory. As an exception, it breaks the
// communicator on the rank that throws it.
struct Fault {
  Fault() = default;
  Fault(Cause cause, const std::vector<int>& ranks, const std::string& text);

  static Fault peers_lost(const std::vector<int>& ranks);
  static Fault mismatch(int rank, const std::string& call, int other_rank,
                        const std::string& other_call);

  Cause cause = Cause::kSystem;
  std::bitset<kMaxRanks> ranks;
  char text[568] = {};  // room for two descriptions
};

}  // namespace stateless
