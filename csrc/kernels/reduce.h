// Element-wise reduction of several buffers in one pass.
#pragma once

#include <vector>

#include "kernels/levels.h"

namespace stateless::kernels {

struct Level {
  const char* name;
  Kernel (*find)(Dtype, ReduceOp);
  Relay (*relay)(bool streams);
};

// The levels that this CPU can run, from scalar upward.
std::vector<Level> supported_levels();

// The level named `cap` if this CPU can run it, and otherwise the highest. `cap` may be null or
// blank. Throws std::invalid_argument if it names no level of any CPU.
Level choose_level(const char* cap);
// The same for the environment's STATELESS_PG_SIMD.
Level configured_level();

// Holds this thread in the default floating-point mode. A rank that flushes subnormals or rounds
// differently would otherwise get other bits than its peers.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode();

 private:
  const uint64_t before_;
};

// Runs `kernel` in that mode.
void reduce(Kernel kernel, std::byte* out, const std::byte* const* sources, int count, size_t bytes,
            std::byte* copy = nullptr);

}  // namespace stateless::kernels
