// Scales a rank's input a piece at a time, for a pre-multiplied sum.
#pragma once

#include <vector>

#include "kernels/reduce.h"
#include "shm/call.h"

namespace stateless::collectives {

class Multiplier {
 public:
  void prepare(const Factor& factor, Dtype dtype, kernels::Level level);

  // `to` may be `from`.
  void scale(std::byte* to, const std::byte* from, size_t bytes) const;
  // The result lasts until the next call.
  const std::byte* scaled(const std::byte* from, size_t bytes);

 private:
  kernels::Kernel product_ = nullptr;
  std::vector<std::byte> factors_;  // the factor, repeated, as the product's second operand
  std::vector<std::byte> scratch_;
};

}  // namespace stateless::collectives
