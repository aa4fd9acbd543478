#include <algorithm>
#include <cfenv>
#include <cstdio>
#include <cstring>

#include "kernels/reduce.h"
#include "tests/harness.h"
#include "tests/reference.h"

using namespace stateless;
using namespace test;

namespace {

// Every level, scalar included, must give the reference's bits and write nothing beyond them.
void check_levels(int dtype, int op, const std::vector<Bytes>& inputs, size_t shift = 0) {
  static const std::vector<kernels::Level> levels = kernels::supported_levels();
  const size_t bytes = inputs[0].size();
  const Bytes expected = reference_reduce(ncclDataType_t(dtype), ncclRedOp_t(op), inputs);
  const auto padded = [&](const Bytes& content) {
    Bytes result(shift + bytes + 64, std::byte{0xa5});
    std::copy(content.begin(), content.end(), result.begin() + shift);
    return result;
  };
  for (const kernels::Level& level : levels) {
    context = std::string(level.name) + " dtype " + std::to_string(dtype) + " op " +
              std::to_string(op) + " bytes " + std::to_string(bytes);
    std::vector<Bytes> buffers;
    std::vector<const std::byte*> sources;
    for (const Bytes& input : inputs) buffers.push_back(padded(input));
    for (const Bytes& buffer : buffers) sources.push_back(&buffer[shift]);
    Bytes separate = padded({}), second = separate;
    for (Bytes* output : {&separate, &buffers.back()}) {
      Bytes* copy = output == &separate ? nullptr : &second;
      kernels::reduce(level.find(Dtype(dtype), ReduceOp(op)), &(*output)[shift], sources.data(),
                      sources.size(), bytes, copy ? &(*copy)[shift] : nullptr);
      CHECK(*output == padded(expected) && (!copy || *copy == *output));
    }
  }
}

std::vector<Bytes> random_inputs(int dtype, int sources, size_t count) {
  std::vector<Bytes> inputs;
  for (int i = 0; i < sources; ++i) {
    inputs.push_back(random_elements(ncclDataType_t(dtype), count, 1000 * count + i));
  }
  return inputs;
}

// The 16-bit values 0 to 65535.
Bytes every_pattern() {
  Bytes bytes;
  for (unsigned i = 0; i < 65536; ++i) bytes.insert(bytes.end(), {std::byte(i), std::byte(i >> 8)});
  return bytes;
}

}  // namespace

TEST(every_level_matches_the_reference_at_any_length_and_alignment) {
  for (const kernels::Level& level : kernels::supported_levels()) std::printf("%s ", level.name);
  for (int dtype = 0; dtype < kDtypeCount; ++dtype) {
    for (const size_t count : {0, 1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 64, 127, 255, 257, 4099}) {
      for (const int sources : {1, 2, 3, 7}) {
        const std::vector<Bytes> inputs = random_inputs(dtype, sources, count);
        for (int op = 0; op < kReduceOpCount; ++op) check_levels(dtype, op, inputs, count % 5);
      }
    }
  }
}

TEST(every_pair_of_8_bit_values_is_right) {
  std::vector<Bytes> inputs(2);
  const Bytes pairs = every_pattern();
  for (size_t i = 0; i < pairs.size(); ++i) inputs[i % 2].push_back(pairs[i]);
  for (const int dtype : {ncclInt8, ncclUint8, ncclFloat8e4m3, ncclFloat8e5m2}) {
    for (int op = 0; op < kReduceOpCount; ++op) check_levels(dtype, op, inputs);
  }
}

TEST(every_16_bit_float_is_right) {
  for (const ncclDataType_t dtype : {ncclFloat16, ncclBfloat16}) {
    const std::vector<Bytes> inputs = {every_pattern(), random_elements(dtype, 65536, 1)};
    for (int op = 0; op < kReduceOpCount; ++op) check_levels(dtype, op, inputs);
    check_levels(dtype, ncclSum, {every_pattern()});
  }
}

TEST(an_average_may_have_more_sources_than_its_type_can_count) {
  for (const int dtype : {ncclInt8, ncclUint8}) {
    for (const int sources : {128, 256}) {
      check_levels(dtype, ncclAvg, random_inputs(dtype, sources, 300));
    }
  }
}

TEST(the_callers_rounding_mode_is_ignored_and_kept) {
  const std::vector<Bytes> inputs = random_inputs(ncclFloat32, 2, 1000);
  const Bytes expected = reference_reduce(ncclFloat32, ncclSum, inputs);
  const std::byte* sources[] = {inputs[0].data(), inputs[1].data()};
  Bytes output(expected.size());
  const kernels::Kernel sum = kernels::choose_level(nullptr).find(Dtype::kFloat32, ReduceOp::kSum);
  std::fesetround(FE_UPWARD);
  kernels::reduce(sum, output.data(), sources, 2, output.size());
  volatile float one = 1, tiny = 1e-20f;
  CHECK(one + tiny > one);
  std::fesetround(FE_TONEAREST);
  CHECK(output == expected);
}

TEST(a_cap_lowers_the_level_and_never_raises_it) {
  const std::string best = kernels::supported_levels().back().name;
  CHECK(kernels::choose_level("scalar").name == std::string("scalar"));
  CHECK(kernels::choose_level(" BASELINE\n").name == std::string("baseline"));
  for (const char* cap : {"avx512", "", " "}) CHECK(kernels::choose_level(cap).name == best);
}

TEST(every_levels_relay_copies_both_ways_at_any_alignment_and_no_further) {
  const Bytes in = random_elements(ncclInt8, 400, 1), inbox = random_elements(ncclInt8, 400, 2);
  for (const kernels::Level& level : kernels::supported_levels()) {
    for (const bool streams : {false, true}) {
      for (size_t offset = 0; offset < 64; ++offset) {
        for (const size_t bytes : {0, 1, 64, 127, 300}) {
          Bytes out(400), box = inbox, expected_out = out, expected_box = box;
          std::copy_n(&inbox[3], bytes, &expected_out[offset]);
          std::copy_n(&in[1], bytes, &expected_box[3]);
          level.relay(streams)(&out[offset], &box[3], &box[3], &in[1], bytes);
          CHECK(out == expected_out && box == expected_box);
        }
      }
    }
  }
}
