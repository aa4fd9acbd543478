#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "tests/harness.h"
#include "tests/ranks.h"
#include "tests/reference.h"

using namespace test;

namespace {

enum Kind { kAllReduce, kBroadcast, kAllGather, kReduceScatter };

Bytes block(const Bytes& whole, size_t index, size_t bytes) {
  return Bytes(whole.begin() + index * bytes, whole.begin() + (index + 1) * bytes);
}

// Runs a call out of place and then in place, on misaligned buffers with a guard byte at each end.
void check(const World& world, int size, Kind kind, size_t count, ncclDataType_t dtype,
           ncclRedOp_t op = ncclSum) {
  const size_t bytes = count * element_size(dtype);
  const int root = count % size;
  std::vector<Bytes> inputs;
  for (int rank = 0; rank < size; ++rank) {
    const size_t elements = kind == kReduceScatter ? size * count : count;
    inputs.push_back(random_elements(dtype, elements, 100 * count + rank));
  }
  Bytes result;
  if (kind == kAllGather || size == 1) {
    for (const Bytes& input : inputs) result.insert(result.end(), input.begin(), input.end());
  } else {
    result = kind == kBroadcast ? inputs[root] : reference_reduce(dtype, op, inputs);
  }

  in_threads(size, [&](int rank) {
    context = "ranks " + std::to_string(size) + " kind " + std::to_string(kind) + " count " +
              std::to_string(count) + " dtype " + std::to_string(dtype) + " op " +
              std::to_string(op);
    const Bytes expected = kind == kReduceScatter ? block(result, rank, bytes) : result;
    const Bytes original = inputs[rank];
    ncclComm_t comm = world[rank];
    for (const bool in_place : {false, true}) {
      constexpr std::byte kGuard{0x5a};
      Bytes space(2 + (in_place ? result.size() : expected.size()), kGuard);
      std::byte* out = &space[1] + (in_place && kind == kReduceScatter ? rank * bytes : 0);
      std::byte* in = inputs[rank].data();
      if (in_place) {
        in = &space[1] + (kind == kAllGather ? rank * bytes : 0);
        std::copy(original.begin(), original.end(), in);
      } else if (kind == kBroadcast && rank != root) {
        in = nullptr;
      }
      const ncclResult_t started =
          kind == kAllReduce   ? ncclAllReduce(in, out, count, dtype, op, comm, nullptr)
          : kind == kBroadcast ? ncclBroadcast(in, out, count, dtype, root, comm, nullptr)
          : kind == kAllGather ? ncclAllGather(in, out, count, dtype, comm, nullptr)
                               : ncclReduceScatter(in, out, count, dtype, op, comm, nullptr);
      CHECK(finish(comm, started) == ncclSuccess);
      CHECK(Bytes(out, out + expected.size()) == expected);
      CHECK(space.front() == kGuard && space.back() == kGuard && inputs[rank] == original);
    }
  });
}

// Checks the int64 counts just below, at and just above each size in bytes.
void check_around(const World& world, int size, Kind kind, const std::vector<size_t>& boundaries) {
  for (const size_t bytes : boundaries) {
    for (const size_t count : {bytes / 8 - 1, bytes / 8, bytes / 8 + 1}) {
      if (!kSanitized || count > bytes / 8) check(world, size, kind, count, ncclInt64);
    }
  }
}

}  // namespace

TEST(every_dtype_and_op_matches_the_reference) {
  for (const int size : {1, 2, 3, 5}) {
    const World world(size);
    for (int number = 0; number < 12; ++number) {
      const auto dtype = ncclDataType_t(number);
      for (const size_t count : {size_t{3}, 12000 / element_size(dtype) + 1}) {
        for (const ncclRedOp_t op : {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg}) {
          if (kSanitized && op != (number + size) % 5) continue;  // kernels_test has them all
          check(world, size, kAllReduce, count, dtype, op);
          check(world, size, kReduceScatter, count / size + 1, dtype, op);
        }
        check(world, size, kBroadcast, count, dtype);
        check(world, size, kAllGather, count, dtype);
      }
    }
  }
}

TEST(sizes_across_each_boundary_are_right) {
  constexpr size_t kKiB = 1024;
  for (const size_t size : {1, 2, 3, 5}) {
    if (kSanitized && size > 3) break;
    const World world(size);
    const size_t buffer = size * 128 * kKiB;
    check_around(world, size, kAllReduce,
                 {8, 192, 32 * kKiB / size, 128 * kKiB, 128 * kKiB + 192, buffer, 3 * buffer});
    check_around(world, size, kBroadcast, {8, 192, buffer / 2, buffer / 2 + 192, 2 * buffer});
    check_around(world, size, kAllGather, {8, 192, buffer / 2, buffer / 2 + 192, 2 * buffer});
    check_around(world, size, kReduceScatter, {8, 192 / size, 128 * kKiB, 384 * kKiB});
  }
}

TEST(two_ranks_are_right_where_they_begin_to_split) {
  const World world(2);
  for (const size_t count : {16 << 10, (16 << 10) + 1, 300'001}) {
    check(world, 2, kAllReduce, count, ncclBfloat16);
  }
  check_around(world, 2, kAllReduce, {32 << 10, 64 << 10, 96 << 10, 160 << 10});
  check_around(world, 2, kAllGather, {64 << 10, (64 << 10) + 192, (128 << 10) + 200});
  check_around(world, 2, kBroadcast, {128 << 10, (128 << 10) + 192, (640 << 10) + 200});
  check(world, 2, kAllReduce, 50'001, ncclInt32, ncclAvg);
}

TEST(three_ranks_are_right_where_they_take_a_second_row) {
  const World world(3);
  check_around(world, 3, kAllReduce,
               {3 * ((32 << 10) - 128), 2 * 3 * (32 << 10), 2 * 3 * (128 << 10)});
}

#if !defined(__SANITIZE_THREAD__)  // slow there, and only the copy to the private output differs
TEST(outputs_large_enough_to_be_streamed_are_right) {
  const World two(2), three(3);
  for (const Kind kind : {kAllReduce, kBroadcast}) check(two, 2, kind, (2 << 20) + 1, ncclInt64);
  check(two, 2, kAllGather, (1 << 20) + 1, ncclInt64);
  check(three, 3, kAllReduce, (2 << 20) + 1, ncclInt64);
  check(three, 3, kAllGather, 700'001, ncclInt64);
}
#endif

// Calls share out the same buffers in different ways, and a rank may be a step ahead of its peers.
TEST(back_to_back_calls_of_different_kinds_keep_their_own_data) {
  for (const int size : {2, 3}) {
    const World world(size);
    in_threads(size, [&](int rank) {
      ncclComm_t comm = world[rank];
      for (int round = 0; round < rounds(120); ++round) {
        const size_t count = std::vector<size_t>{5, 3000, 20'000, 70'000, 200'000}[round % 5];
        const int root = round % size, sum = size * (size - 1) / 2 + size * round;
        std::vector<int> data(count, rank + round), all(size * count);
        int* values = data.data();
        CHECK(finish(comm,
                     ncclAllReduce(values, values, count, ncclInt32, ncclSum, comm, nullptr)) == 0);
        if (round % 4 == 1) {
          CHECK(finish(comm, ncclBcast(values, count, ncclInt32, root, comm, nullptr)) == 0);
        } else if (round % 4 == 2) {
          CHECK(finish(comm, ncclAllGather(values, all.data(), count, ncclInt32, comm, nullptr)) ==
                0);
          CHECK(finish(comm, ncclReduceScatter(all.data(), values, count, ncclInt32, ncclMin, comm,
                                               nullptr)) == 0);
          CHECK(all == std::vector<int>(all.size(), sum));
        }
        CHECK(data == std::vector<int>(count, sum));
      }
    });
  }
}

TEST(many_ranks_work) {
  constexpr int kSize = kSanitized ? 10 : 64;
  const World world(kSize);
  for (const Kind kind : {kAllReduce, kBroadcast, kAllGather, kReduceScatter}) {
    for (const size_t count : {1, 300}) check(world, kSize, kind, count, ncclFloat32);
  }
  check(world, kSize, kAllReduce, 140'000, ncclInt64);
}

TEST(all_to_all_gather_and_scatter_put_each_block_in_its_place) {
  for (const int size : {1, 2, 5}) {
    const World world(size);
    for (const size_t count : {0, 1, 50, kSanitized ? 40'001 : 100'001}) {
      const int root = count % size;
      std::vector<std::vector<int>> inputs;
      for (int rank = 0; rank < size; ++rank) inputs.push_back(pattern(size * count, rank));
      const auto holds = [&](const int* data, int owner, int index) {
        return std::equal(data, data + count, inputs[owner].data() + index * count);
      };
      in_threads(size, [&](int rank) {
        ncclComm_t comm = world[rank];
        const int* in = inputs[rank].data();
        std::vector<int> space(size * count);
        int* out = space.data();
        CHECK(finish(comm, ncclAlltoAll(in, out, count, ncclInt32, comm, nullptr)) == 0);
        for (int peer = 0; peer < size; ++peer) CHECK(holds(out + peer * count, peer, rank));

        CHECK(finish(comm, ncclGather(in, rank == root ? out : nullptr, count, ncclInt32, root,
                                      comm, nullptr)) == 0);
        for (int peer = 0; rank == root && peer < size; ++peer) {
          CHECK(holds(out + peer * count, peer, 0));
        }
        CHECK(finish(comm, ncclScatter(rank == root ? in : nullptr, out, count, ncclInt32, root,
                                       comm, nullptr)) == 0);
        CHECK(holds(out, root, rank));
        CHECK(finish(comm, ncclBcast(out, count, ncclInt32, root, comm, nullptr)) == 0);
        CHECK(holds(out, root, root));
      });
    }
  }
}

TEST(back_to_back_calls_on_overlapping_communicators_keep_their_own_data) {
  const World four(4), three(3);
  in_threads(4, [&](int rank) {
    for (int round = 0; round < rounds(3000); ++round) {
      std::vector<int> values(round % 7 == 0 ? 5000 : round % 100 + 1, rank + round);
      for (const World* world : {&four, &three}) {
        if (world == &three && rank == 3) continue;
        ncclComm_t comm = (*world)[rank];
        CHECK(finish(comm, ncclAllReduce(values.data(), values.data(), values.size(), ncclInt32,
                                         ncclSum, comm, nullptr)) == ncclSuccess);
      }
      const int expected = (6 + 4 * round) * (rank == 3 ? 1 : 3);
      CHECK(values == std::vector<int>(values.size(), expected));
    }
  });
}

#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)  // too much to instrument
TEST(a_count_beyond_32_bits_works_and_keeps_returning_to_its_caller) {
  // One small file mapped over and over stands in for a huge buffer, and only the tail is distinct.
  constexpr size_t kTile = 4 << 20, kBody = size_t{4} << 30, kTail = 100;
  const World world(2);
  in_threads(2, [&](int rank) {
    auto* data = static_cast<char*>(mmap(nullptr, kBody + kTail, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    const int tile = memfd_create("tile", 0);
    CHECK(data != MAP_FAILED && ftruncate(tile, kTile) == 0);
    for (size_t at = 0; at < kBody; at += kTile) {
      CHECK(mmap(data + at, kTile, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED | MAP_POPULATE,
                 tile, 0) != MAP_FAILED);
    }
    std::memset(data + kBody, rank + 1, kTail);
    ncclResult_t result =
        ncclAllReduce(data, data, kBody + kTail, ncclUint8, ncclSum, world[rank], nullptr);
    CHECK(result == ncclInProgress);
    while (result == ncclInProgress) {
      const Stopwatch watch;
      result = poll(world[rank]);
      CHECK(watch.seconds() < 1);
    }
    CHECK(result == ncclSuccess && data[0] == 0);
    CHECK(std::string(data + kBody, kTail) == std::string(kTail, 3));
    munmap(data, kBody + kTail);
    close(tile);
  });
}
#endif
