#include "tests/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <type_traits>

namespace test {
namespace {

template <class T>
T element(const Bytes& bytes, size_t index) {
  T value;
  std::memcpy(&value, &bytes[index * sizeof value], sizeof value);
  return value;
}

// A float of up to 16 bits as a sorted table of its values, in which rounding is a search.
class FloatTable {
 public:
  FloatTable(int exponent_bits, int mantissa_bits, bool has_infinity, unsigned nan)
      : sign_(1u << (exponent_bits + mantissa_bits)), nan_(nan), has_infinity_(has_infinity) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const unsigned one = 1u << mantissa_bits;
    // With infinities, the last entry is the power of two that infinity stands in for.
    const unsigned last = has_infinity ? sign_ - one : sign_ - 2;
    for (unsigned code = 0; code <= last; ++code) {
      const int exponent = code / one;
      const double digits = code % one + (exponent ? one : 0);
      values_.push_back(std::ldexp(digits, std::max(exponent, 1) - bias - mantissa_bits));
    }
  }

  float decode(unsigned code) const {
    const unsigned magnitude = code & (sign_ - 1);
    if (magnitude >= values_.size()) return NAN;
    const bool infinite = has_infinity_ && magnitude == values_.size() - 1;
    const float value = infinite ? INFINITY : static_cast<float>(values_[magnitude]);
    return code & sign_ ? -value : value;
  }

  unsigned encode(float value) const {
    if (std::isnan(value)) return nan_;
    const double magnitude = std::min<double>(std::fabs(value), values_.back());
    unsigned code = std::lower_bound(values_.begin(), values_.end(), magnitude) - values_.begin();
    if (code > 0) {
      const double up = values_[code] - magnitude, down = magnitude - values_[code - 1];
      if (down < up || (down == up && code % 2 == 1)) --code;
    }
    return std::signbit(value) ? code | sign_ : code;
  }

 private:
  unsigned sign_;
  unsigned nan_;
  bool has_infinity_;
  std::vector<double> values_;
};

template <class T>
T fold_floats(ncclRedOp_t op, const std::vector<T>& values) {
  const T scale = op == ncclAvg ? T{1} / values.size() : T{1};
  T total = values[0] * scale;
  for (size_t i = 1; i < values.size(); ++i) {
    if (std::isnan(values[i])) total = values[i];
    if (op == ncclSum || op == ncclAvg) total += values[i] * scale;
    if (op == ncclProd) total *= values[i];
    if (op == ncclMax) total = std::max(total, values[i]);
    if (op == ncclMin) total = std::min(total, values[i]);
  }
  return std::isnan(total) ? std::numeric_limits<T>::quiet_NaN() : total;
}

template <class T>
T fold_integers(ncclRedOp_t op, const std::vector<T>& values) {
  if (op == ncclMax) return *std::max_element(values.begin(), values.end());
  if (op == ncclMin) return *std::min_element(values.begin(), values.end());
  uint64_t total = op == ncclProd;
  for (const T value : values) total = op == ncclProd ? total * value : total + value;
  const __int128 divisor = op == ncclAvg ? values.size() : 1;
  return static_cast<T>(static_cast<T>(total) / divisor);
}

template <class T, class Fold>
Bytes reduce_each(ncclRedOp_t op, const std::vector<Bytes>& inputs, Fold fold) {
  Bytes output(inputs[0].size());
  std::vector<T> column(inputs.size());
  for (size_t i = 0; i < output.size() / sizeof(T); ++i) {
    for (size_t rank = 0; rank < inputs.size(); ++rank) column[rank] = element<T>(inputs[rank], i);
    const T result = fold(op, column);
    std::memcpy(&output[i * sizeof result], &result, sizeof result);
  }
  return output;
}

template <class T>
Bytes reduce_native(ncclRedOp_t op, const std::vector<Bytes>& inputs) {
  if constexpr (std::is_integral_v<T>) {
    return reduce_each<T>(op, inputs, fold_integers<T>);
  } else {
    return reduce_each<T>(op, inputs, fold_floats<T>);
  }
}

template <class Code, int kExponentBits, int kMantissaBits, bool kHasInfinity, unsigned kNan>
Bytes reduce_small(ncclRedOp_t op, const std::vector<Bytes>& inputs) {
  static const FloatTable table(kExponentBits, kMantissaBits, kHasInfinity, kNan);
  std::vector<float> wide(inputs.size());
  return reduce_each<Code>(op, inputs, [&](ncclRedOp_t, const std::vector<Code>& codes) {
    for (size_t i = 0; i < codes.size(); ++i) wide[i] = table.decode(codes[i]);
    return static_cast<Code>(table.encode(fold_floats(op, wide)));
  });
}

struct Traits {
  size_t size;
  uint64_t one;
  uint64_t largest;  // infinity, where there is one
  Bytes (*reduce)(ncclRedOp_t, const std::vector<Bytes>&);
};

constexpr Traits kTraits[] = {
    {1, 1, INT8_MAX, reduce_native<int8_t>},
    {1, 1, UINT8_MAX, reduce_native<uint8_t>},
    {4, 1, INT32_MAX, reduce_native<int32_t>},
    {4, 1, UINT32_MAX, reduce_native<uint32_t>},
    {8, 1, INT64_MAX, reduce_native<int64_t>},
    {8, 1, UINT64_MAX, reduce_native<uint64_t>},
    {2, 0x3c00, 0x7c00, reduce_small<uint16_t, 5, 10, true, 0x7e00>},
    {4, 0x3f800000, 0x7f800000, reduce_native<float>},
    {8, 0x3ffull << 52, 0x7ffull << 52, reduce_native<double>},
    {2, 0x3f80, 0x7f80, reduce_small<uint16_t, 8, 7, true, 0x7fc0>},
    {1, 0x38, 0x7e, reduce_small<uint8_t, 4, 3, false, 0x7f>},
    {1, 0x3c, 0x7c, reduce_small<uint8_t, 5, 2, true, 0x7e>},
};

}  // namespace

size_t element_size(ncclDataType_t dtype) { return kTraits[dtype].size; }

Bytes random_elements(ncclDataType_t dtype, size_t count, uint64_t seed) {
  const Traits& traits = kTraits[dtype];
  const uint64_t sign = uint64_t{1} << (8 * traits.size - 1);
  const uint64_t edges[] = {0, 1, 2, traits.largest - 1, traits.largest, traits.largest + 1};
  std::mt19937_64 random(seed);
  Bytes bytes(count * traits.size);
  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = random();
    const uint64_t choice = random() % 8;
    if (choice == 0) bits = edges[bits % 6] ^ (bits & sign);
    if (choice > 4) bits = (traits.one + bits % (sign / 64 + 8)) ^ (bits & sign);
    std::memcpy(&bytes[i * traits.size], &bits, traits.size);
  }
  return bytes;
}

Bytes reference_reduce(ncclDataType_t dtype, ncclRedOp_t op, const std::vector<Bytes>& inputs) {
  return kTraits[dtype].reduce(op, inputs);
}

}  // namespace test
