#include "collectives/multiplier.h"

#include <algorithm>

namespace stateless::collectives {

void Multiplier::prepare(const Factor& factor, Dtype dtype, kernels::Level level) {
  constexpr size_t kRunBytes = 2048;
  product_ = level.find(dtype, ReduceOp::kProd);
  factors_.resize(kRunBytes);
  std::memcpy(factors_.data(), factor.address ? factor.address : factor.value.data(),
              size_of(dtype));
  for (size_t filled = size_of(dtype); filled < kRunBytes; filled *= 2) {
    std::memcpy(&factors_[filled], factors_.data(), filled);
  }
}

void Multiplier::scale(std::byte* to, const std::byte* from, size_t bytes) const {
  for (size_t at = 0; at < bytes; at += factors_.size()) {
    const std::byte* operands[] = {from + at, factors_.data()};
    kernels::reduce(product_, to + at, operands, 2, std::min(factors_.size(), bytes - at));
  }
}

const std::byte* Multiplier::scaled(const std::byte* from, size_t bytes) {
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  scale(scratch_.data(), from, bytes);
  return scratch_.data();
}

}  // namespace stateless::collectives
