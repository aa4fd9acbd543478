// What a reduction should give, worked out without any of the library's code.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "api/abi.h"

namespace test {

using Bytes = std::vector<std::byte>;

// The standard library's compares byte by byte, which is slow under a sanitizer.
inline bool operator==(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

size_t element_size(ncclDataType_t dtype);

// Half the elements are random bits. The rest are edge cases and, for floats, numbers near one, so
// that sums and products have to round.
Bytes random_elements(ncclDataType_t dtype, size_t count, uint64_t seed);

Bytes reference_reduce(ncclDataType_t dtype, ncclRedOp_t op, const std::vector<Bytes>& inputs);

}  // namespace test
