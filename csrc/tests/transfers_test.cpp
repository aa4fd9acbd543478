#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <ctime>
#include <random>
#include <thread>

#include "tests/harness.h"
#include "tests/ranks.h"
#include "tests/reference.h"

using namespace test;

namespace {

// The memory that the process's one communicator really takes.
size_t resident_bytes() {
  size_t bytes = 0;
  DIR* directory = opendir("/proc/self/fd");
  while (const dirent* entry = readdir(directory)) {
    char target[64] = {};
    struct stat status;
    if (readlinkat(dirfd(directory), entry->d_name, target, sizeof target - 1) > 0 &&
        contains(target, "memfd:stateless_pg") && fstat(std::atoi(entry->d_name), &status) == 0) {
      bytes = status.st_blocks * 512;
    }
  }
  closedir(directory);
  return bytes;
}

}  // namespace

TEST(messages_of_every_size_arrive_whole_and_in_order) {
  std::vector<size_t> sizes = {0, 0, (16 << 20) + 3};
  for (const size_t edge : {1, 192, 256, 16 << 10, 128 << 10, 512 << 10, 2 << 20}) {
    for (const size_t bytes : {edge - 1, edge, edge + 1}) sizes.push_back(bytes);
  }
  std::mt19937 random(1);
  for (int i = 0; i < rounds(2000); ++i) sizes.push_back(random() % (i % 20 ? 400 : 200'000));
  const Bytes source = random_elements(ncclInt64, (2 << 20) + 1000, 1);

  for (const int size : {2, 40}) {
    const World world(size);
    in_threads(2, [&](int rank) {
      ncclComm_t comm = world[rank];
      for (size_t i = 0; i < sizes.size(); ++i) {
        const size_t bytes = sizes[i];
        context = "message " + std::to_string(i) + " of " + std::to_string(bytes) + " bytes";
        if (rank == 0) {
          const void* data = bytes ? &source[i] : nullptr;
          CHECK(finish(comm, ncclSend(data, bytes, ncclInt8, 1, comm, nullptr)) == ncclSuccess);
          continue;
        }
        constexpr std::byte kGuard{0x5a};
        Bytes space(bytes + 2, kGuard);
        CHECK(finish(comm, ncclRecv(&space[1], bytes, ncclInt8, 0, comm, nullptr)) == ncclSuccess);
        CHECK(std::memcmp(&space[1], &source[i], bytes) == 0);
        CHECK(space.front() == kGuard && space.back() == kGuard);
      }
    });
  }
}

TEST(a_send_waits_for_its_receive_and_for_nobody_else) {
  const World world(3);
  for (const size_t count : {0, 1, 1000}) {
    const std::vector<int> sent = pattern(count, 1);
    std::vector<int> data(count);
    int values[] = {1, 2, 3};
    CHECK(begin_sum(world[1], values[1]) == ncclInProgress);
    CHECK(begin_send(world[0], sent, 2) == ncclInProgress && poll(world[0]) == ncclInProgress);
    CHECK(diagnose(world[0]) == Diagnosis{statelessWaiting, {2}});
    CHECK(finish(world[2], begin_recv(world[2], data, 0)) == ncclSuccess && data == sent);
    CHECK(poll(world[0]) == ncclSuccess);
    for (const int rank : {0, 2}) begin_sum(world[rank], values[rank]);
    for (const int rank : {0, 1, 2}) CHECK(poll(world[rank]) == 0 && values[rank] == 6);
  }
}

TEST(a_pair_that_differs_sees_both_calls_and_nothing_is_written) {
  struct Case {
    size_t count;
    ncclDataType_t dtype;
    const char* label;
    std::string shown;
  };
  const Case cases[] = {{0, ncclInt32, "", "count=0, dtype=int32"},
                        {300'000, ncclInt32, "", "count=300000, dtype=int32"},
                        {4, ncclFloat32, "", "count=4, dtype=float32"},
                        {4, ncclInt32, "other", "count=4, dtype=other as int32"}};
  for (const Case& odd : cases) {
    for (const bool send_first : {false, true}) {
      const World world(3);
      const std::vector<int> sent = pattern(300'000, 1);
      std::vector<int> data(4);
      if (!send_first) CHECK(begin_recv(world[1], data, 2) == ncclInProgress);
      statelessCommLabelNextCall(world[2], odd.label);
      ncclSend(sent.data(), odd.count, odd.dtype, 1, world[2], nullptr);
      if (send_first) begin_recv(world[1], data, 2);
      begin_recv(world[0], data, 1);
      for (const int rank : {0, 1, 2}) {
        CHECK(poll(world[rank]) == ncclInvalidUsage && data == std::vector<int>(4));
        CHECK(diagnose(world[rank]) == Diagnosis{statelessMismatch, {1, 2}});
        CHECK(ncclGetLastError(world[rank]) ==
              "rank 2 called send(" + odd.shown +
                  ", peer=1) but rank 1 called recv(count=4, dtype=int32, peer=2)");
      }
    }
  }
}

TEST(bad_transfers_are_refused_and_leave_the_communicator_usable) {
  const World world(2);
  std::vector<int> data(1);
  for (const int peer : {-1, 2}) CHECK(begin_send(world[0], data, peer) == ncclInvalidArgument);
  CHECK(ncclSend(nullptr, 1, ncclInt8, 1, world[0], nullptr) == ncclInvalidArgument);
  CHECK(ncclRecv(nullptr, 1, ncclInt8, 1, world[0], nullptr) == ncclInvalidArgument);
  CHECK(begin_send(world[0], data, 0) == ncclInvalidUsage);
  CHECK(begin_recv(world[0], data, 1) == ncclInProgress);
  CHECK(begin_send(world[1], {7}, 0) == ncclSuccess && poll(world[0]) == 0 && data[0] == 7);
}

TEST(a_pair_goes_on_and_sleeps_after_another_rank_has_left) {
  World world(3);
  world.destroy(2);
  std::vector<int> data(1);
  CHECK(begin_recv(world[0], data, 1) == ncclInProgress);
  const std::clock_t cpu_before = std::clock();
  for (const Stopwatch watch; watch.seconds() < 0.3;) CHECK(poll(world[0]) == ncclInProgress);
  CHECK(std::clock() - cpu_before < CLOCKS_PER_SEC / 20);
  CHECK(begin_send(world[1], {7}, 0) == ncclSuccess && poll(world[0]) == 0 && data[0] == 7);

  world.abort(1);
  CHECK(begin_recv(world[0], data, 1) == ncclRemoteError);
  CHECK(diagnose(world[0]) == Diagnosis{statelessAborted, {1}});
}

TEST(a_pair_agrees_on_the_last_transfer_when_a_third_rank_aborts) {
  std::mt19937 random(1);
  for (int round = 0; round < rounds(300); ++round) {
    World world(3);
    const auto delay = std::chrono::microseconds(random() % 600);
    const std::vector<int> sent = pattern(round % 3 == 0 ? 1 : round % 3 == 1 ? 9000 : 200'000, 1);
    int completed[2] = {};
    in_threads(3, [&](int rank) {
      if (rank == 2) {
        std::this_thread::sleep_for(delay);
        return world.abort(2);
      }
      for (ncclComm_t comm = world[rank];; ++completed[rank]) {
        std::vector<int> data(rank ? sent.size() : 0);
        if (finish(comm, rank ? begin_recv(comm, data, 0) : begin_send(comm, sent, 1))) break;
        CHECK(rank == 0 || data == sent);
      }
      CHECK(diagnose(world[rank]) == Diagnosis{statelessAborted, {2}});
    });
    CHECK(completed[0] == completed[1]);
  }
}

TEST(a_transfer_that_returned_completes_after_its_rank_has_left) {
  for (const auto leave : {&World::abort, &World::destroy}) {
    for (const int quitter : {0, 1}) {
      World world(2);
      const std::vector<int> sent = pattern(50'000, 1);
      std::vector<int> data(sent.size());
      const auto start = [&](int rank) {
        return rank ? begin_recv(world[1], data, 0) : begin_send(world[0], sent, 1);
      };
      const int stayer = 1 - quitter;
      CHECK(start(stayer) == ncclInProgress && poll(world[stayer]) == ncclInProgress);
      CHECK(finish(world[quitter], start(quitter)) == ncclSuccess);
      (world.*leave)(quitter);
      CHECK(finish(world[stayer]) == ncclSuccess && data == sent);
      CHECK(finish(world[stayer], start(stayer)) == ncclRemoteError);
      CHECK(diagnose(world[stayer]).ranks == std::vector<int>{quitter});
    }
  }
}

TEST(only_the_pairs_that_talk_take_memory) {
  const World world(16);
  const size_t before = resident_bytes();
  CHECK(before > 0 && before < 16 * (2 << 20) + (1 << 20));
  in_threads(2, [&](int rank) {
    ncclComm_t comm = world[rank];
    std::vector<int> data(1 << 20);
    CHECK(finish(comm, rank ? begin_recv(comm, data, 0) : begin_send(comm, data, 1)) == 0);
  });
  CHECK(resident_bytes() > before && resident_bytes() < before + (1 << 20));
}
