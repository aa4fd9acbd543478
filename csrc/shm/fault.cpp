#include "shm/fault.h"

#include <algorithm>

namespace stateless {

Fault::Fault(Cause cause, const std::vector<int>& ranks, const std::string& text) : cause(cause) {
  for (int rank : ranks) this->ranks.set(rank);
  text.copy(this->text, sizeof this->text - 1);
}

Fault Fault::peers_lost(const std::vector<int>& ranks) {
  const size_t named = std::min<size_t>(ranks.size(), 16);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < named; ++i) text += (i ? ", " : "") + std::to_string(ranks[i]);
  if (named < ranks.size()) text += " and " + std::to_string(ranks.size() - named) + " more";
  return {Cause::kPeerLost, ranks,
          text + " exited, died or destroyed the communicator while still needed"};
}

Fault Fault::mismatch(int rank, const std::string& call, int other_rank,
                      const std::string& other_call) {
  return {Cause::kMismatch,
          {rank, other_rank},
          "rank " + std::to_string(rank) + " called " + call + " but rank " +
              std::to_string(other_rank) + " called " + other_call};
}

}  // namespace stateless
