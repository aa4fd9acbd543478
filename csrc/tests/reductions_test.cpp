#include <cstring>

#include "tests/harness.h"
#include "tests/ranks.h"
#include "tests/reference.h"

using namespace test;

namespace {

constexpr ncclRedOp_t kOps[] = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg};

std::vector<Bytes> inputs_for(int size, ncclDataType_t dtype, size_t count) {
  std::vector<Bytes> inputs;
  for (int rank = 0; rank < size; ++rank) inputs.push_back(random_elements(dtype, count, rank));
  return inputs;
}

Bytes expected_from(ncclDataType_t dtype, ncclRedOp_t op, const std::vector<Bytes>& inputs) {
  return inputs.size() == 1 ? inputs[0] : reference_reduce(dtype, op, inputs);
}

void check_reduce(const World& world, int size, size_t count, ncclDataType_t dtype,
                  ncclRedOp_t op) {
  const std::vector<Bytes> inputs = inputs_for(size, dtype, count);
  const Bytes expected = expected_from(dtype, op, inputs);
  const int root = (count + op) % size;
  in_threads(size, [&](int rank) {
    context = "ranks " + std::to_string(size) + " count " + std::to_string(count) + " dtype " +
              std::to_string(dtype) + " op " + std::to_string(op);
    ncclComm_t comm = world[rank];
    Bytes in = inputs[rank], out(rank == root ? in.size() : 0);
    for (Bytes* target : {&out, &in}) {
      CHECK(finish(comm, ncclReduce(in.data(), target->data(), count, dtype, op, root, comm,
                                    nullptr)) == ncclSuccess);
      CHECK(rank == root ? *target == expected : in == inputs[rank]);
    }
  });
}

}  // namespace

TEST(a_reduce_matches_the_reference_and_writes_only_on_the_root) {
  for (const int size : {1, 2, 3, 5}) {
    const World world(size);
    for (int dtype = 0; dtype < 12; ++dtype) {
      for (const ncclRedOp_t op : kOps) {
        if (kSanitized && op != (dtype + size) % 5) continue;
        check_reduce(world, size, 67, ncclDataType_t(dtype), op);
      }
    }
    for (const size_t count : {0, 24, 25, 4096, 4097, 16'385, 250'001}) {
      check_reduce(world, size, count, ncclInt64, ncclSum);
    }
    check_reduce(world, size, 20'001, ncclBfloat16, ncclAvg);
  }
}

TEST(a_local_reduction_matches_the_reference_into_any_of_its_inputs) {
  in_threads(12, [](int number) {
    const auto dtype = ncclDataType_t(number);
    for (const int n : {1, 2, 5}) {
      for (const ncclRedOp_t op : kOps) {
        std::vector<Bytes> inputs = inputs_for(n, dtype, 301);
        const Bytes expected = expected_from(dtype, op, inputs);
        std::vector<const void*> pointers;
        for (const Bytes& input : inputs) pointers.push_back(input.data());
        Bytes apart(expected.size());
        for (Bytes* out : {&apart, &inputs[op % n]}) {
          CHECK(statelessReduce(out->data(), pointers.data(), n, 301, dtype, op) == ncclSuccess);
          CHECK(*out == expected);
        }
      }
    }
  });
  int value = 0;
  const void* inputs[] = {&value, nullptr};
  CHECK(statelessReduce(nullptr, nullptr, 2, 0, ncclInt8, ncclSum) == ncclSuccess);
  for (const int n : {0, 2}) {
    CHECK(statelessReduce(&value, inputs, n, 1, ncclInt8, ncclSum) == ncclInvalidArgument);
  }
  CHECK(statelessReduce(&value, inputs, 1, 1, ncclInt8, ncclRedOp_t(5)) == ncclInvalidArgument);
}

TEST(a_float_reduction_in_stages_has_the_bits_of_one_that_is_made_at_once) {
  constexpr int kRanks = 3;
  for (int type = ncclFloat16; type <= ncclFloat8e5m2; ++type) {
    const auto dtype = ncclDataType_t(type), wide = dtype == ncclFloat64 ? dtype : ncclFloat32;
    for (const ncclRedOp_t op : {ncclSum, ncclProd, ncclAvg}) {
      for (const size_t count : {1, 4, 1003}) {
        const std::vector<Bytes> inputs = inputs_for(kRanks, dtype, count);
        Bytes total(count * element_size(wide)), next = total, rounded(inputs[0].size());
        const void* pair[] = {total.data(), next.data()};
        for (int rank = 0; rank < kRanks; ++rank) {
          CHECK(statelessWiden((rank ? next : total).data(), inputs[rank].data(), count, dtype,
                               op == ncclAvg ? kRanks : 1) == ncclSuccess);
          CHECK(rank == 0 || statelessReduce(total.data(), pair, 2, count, wide,
                                             op == ncclAvg ? ncclSum : op) == ncclSuccess);
        }
        const ncclResult_t result = statelessNarrow(rounded.data(), total.data(), count, dtype);
        CHECK(result == (dtype == wide ? ncclInvalidArgument : ncclSuccess));
        CHECK((dtype == wide ? total : rounded) == reference_reduce(dtype, op, inputs));
      }
    }
  }
  float in = 0, out = 0;
  CHECK(statelessWiden(&out, &in, 1, ncclInt32, 1) == ncclInvalidArgument);
  CHECK(statelessWiden(&out, &in, 1, ncclFloat32, 0) == ncclInvalidArgument);
  CHECK(statelessNarrow(&out, nullptr, 1, ncclFloat16) == ncclInvalidArgument);
}

TEST(a_premultiplied_sum_scales_each_rank_by_its_own_scalar) {
  for (const int size : {1, 2, 4}) {
    const World world(size);
    for (const ncclDataType_t dtype : {ncclInt8, ncclInt64, ncclFloat32, ncclBfloat16}) {
      for (const size_t block : {size_t{3}, dtype == ncclInt64 ? size_t{40'001} : 5001}) {
        const size_t count = size * block, width = element_size(dtype);
        const std::vector<Bytes> inputs = inputs_for(size, dtype, count);
        const Bytes scalars = random_elements(dtype, size, block);
        std::vector<Bytes> scaled;
        for (int rank = 0; rank < size; ++rank) {
          Bytes repeated(count * width);
          for (size_t i = 0; i < repeated.size(); ++i)
            repeated[i] = scalars[rank * width + i % width];
          scaled.push_back(reference_reduce(dtype, ncclProd, {inputs[rank], repeated}));
        }
        const Bytes expected = expected_from(dtype, ncclSum, scaled);

        in_threads(size, [&](int rank) {
          ncclComm_t comm = world[rank];
          Bytes all = inputs[rank], rooted(all.size()), part(block * width);
          // An immediate scalar is read at once, and the other kind only when the call runs.
          const bool late = rank % 2;
          std::byte scalar[8] = {};
          if (!late) std::memcpy(scalar, &scalars[rank * width], width);
          ncclRedOp_t op;
          CHECK(ncclRedOpCreatePreMulSum(&op, scalar, dtype, ncclScalarResidence_t(!late), comm) ==
                0);
          const ncclResult_t ended = in_group([&] {
            ncclReduce(all.data(), rooted.data(), count, dtype, op, 0, comm, nullptr);
            ncclReduceScatter(all.data(), part.data(), block, dtype, op, comm, nullptr);
            ncclAllReduce(all.data(), all.data(), count, dtype, op, comm, nullptr);
            CHECK(ncclRedOpDestroy(op, comm) == ncclSuccess);
            late ? std::memcpy(scalar, &scalars[rank * width], width) : std::memset(scalar, 0, 8);
          });
          CHECK(finish(comm, ended) == ncclSuccess && all == expected);
          CHECK(rank != 0 || rooted == expected);
          CHECK(std::memcmp(part.data(), &expected[rank * part.size()], part.size()) == 0);
        });
      }
    }
  }
}

TEST(a_premultiplied_sum_belongs_to_one_communicator_and_data_type) {
  const World world(1), other(1);
  float value = 2;
  ncclRedOp_t op;
  const auto use = [&](ncclDataType_t dtype, ncclComm_t comm) {
    return ncclAllReduce(&value, &value, 1, dtype, op, comm, nullptr);
  };
  CHECK(ncclRedOpCreatePreMulSum(&op, &value, ncclFloat32, ncclScalarHostImmediate, world[0]) == 0);
  CHECK(use(ncclInt32, world[0]) == ncclInvalidArgument);
  CHECK(use(ncclFloat32, other[0]) == ncclInvalidArgument);
  CHECK(use(ncclFloat32, world[0]) == ncclSuccess && value == 4);
  CHECK(ncclRedOpDestroy(ncclSum, world[0]) == ncclInvalidArgument);
  CHECK(ncclRedOpDestroy(op, world[0]) == 0 && use(ncclFloat32, world[0]) == ncclInvalidArgument);
}
