#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "tests/harness.h"
#include "tests/ranks.h"

using namespace test;

TEST(version_and_error_strings_need_no_communicator) {
  int version = 0;
  CHECK(ncclGetVersion(&version) == ncclSuccess && version == 22907);
  for (int code = -1; code < 12; ++code) CHECK(*ncclGetErrorString(ncclResult_t(code)));
  CHECK(ncclCommDestroy(nullptr) == ncclSuccess && ncclCommAbort(nullptr) == ncclSuccess);
}

TEST(init_refuses_bad_arguments_and_gives_no_handle) {
  ncclComm_t comm;
  ncclConfig_t blank{};
  for (const auto& [size, rank] : {std::pair{0, 0}, {2, 2}, {2, -1}, {1025, 0}}) {
    CHECK(ncclCommInitRank(&comm, size, new_id(), rank) == ncclInvalidArgument && !comm);
  }
  CHECK(ncclCommInitRank(&comm, 1, ncclUniqueId{}, 0) == ncclInvalidArgument);
  CHECK(ncclCommInitRankConfig(&comm, 1, new_id(), 0, &blank) == ncclInvalidArgument);
  CHECK(ncclCommInitRank(nullptr, 1, new_id(), 0) == ncclInvalidArgument);
}

TEST(a_refused_call_leaves_the_communicator_usable) {
  const World world(2);
  int values[] = {1, 2};
  const auto refused = [&](void* data, size_t count, int dtype, int op) {
    return ncclAllReduce(data, data, count, ncclDataType_t(dtype), ncclRedOp_t(op), world[0],
                         nullptr) == ncclInvalidArgument;
  };
  CHECK(refused(values, 1, 12, 0) && refused(values, 1, 256, 0) && refused(values, 1, 0, 5));
  CHECK(refused(nullptr, 1, 0, 0) && refused(values, ~size_t{0}, ncclInt64, 0));
  CHECK(ncclBroadcast(values, values, 1, ncclInt8, 2, world[0], nullptr) == ncclInvalidArgument);
  CHECK(contains(ncclGetLastError(world[0]), "ncclBroadcast: root 2"));
  CHECK(statelessCommLabelNextCall(world[0], std::string(32, 'x').c_str()) == ncclInvalidArgument);
  CHECK(begin_sum(nullptr, values[0]) == ncclInvalidArgument);
  CHECK(contains(ncclGetLastError(nullptr), "ncclAllReduce"));

  CHECK(begin_sum(world[0], values[0]) == ncclInProgress);
  CHECK(refused(values, 1, ncclInt32, 0));
  CHECK(ncclCommFinalize(world[0]) == ncclInProgress);
  CHECK(begin_sum(world[1], values[1]) == ncclSuccess);
  CHECK(poll(world[0]) == ncclSuccess && values[0] == 3);
  CHECK(refused(values, 1, ncclInt32, 0));
}

TEST(registering_and_suspending_check_their_arguments) {
  const World world(2);
  void *buffer, *handle;
  ncclWindow_t window;
  CHECK(ncclMemAlloc(&buffer, 100) == ncclSuccess && uintptr_t(buffer) % 4096 == 0);
  CHECK(ncclCommRegister(world[0], buffer, 100, &handle) == ncclSuccess && handle);
  CHECK(ncclCommWindowRegister(world[0], buffer, 100, &window, 1) == ncclSuccess && window);
  CHECK(ncclCommDeregister(world[1], handle) == ncclInvalidArgument);
  CHECK(ncclCommDeregister(world[0], window) == ncclInvalidArgument);
  CHECK(ncclCommDeregister(world[0], handle) == ncclSuccess);
  CHECK(ncclCommDeregister(world[0], handle) == ncclInvalidArgument);
  CHECK(ncclCommWindowDeregister(world[0], window) == ncclSuccess);
  CHECK(ncclCommWindowDeregister(world[0], nullptr) == ncclSuccess);
  CHECK(ncclCommRegister(world[0], nullptr, 100, &handle) == ncclInvalidArgument);
  CHECK(ncclCommWindowRegister(world[0], buffer, 100, &window, 256) == ncclInvalidArgument);
  CHECK(ncclCommSuspend(world[0], 1) == ncclSuccess && ncclCommResume(world[0]) == ncclSuccess);
  CHECK(ncclCommSuspend(world[0], 2) == ncclInvalidArgument);
  CHECK(ncclCommResume(nullptr) == ncclInvalidArgument);
  CHECK(ncclMemFree(buffer) == ncclSuccess && ncclMemFree(nullptr) == ncclSuccess);
  CHECK(ncclMemAlloc(nullptr, 1) == ncclInvalidArgument);
}

TEST(a_communicator_tells_its_device_its_windows_and_its_memory) {
  ncclComm_t comms[2], child;
  const int devices[] = {5, 3};
  CHECK(ncclCommInitAll(comms, 2, devices) == ncclSuccess);
  ncclComm_t none;
  CHECK(in_group([&] {
          ncclCommSplit(comms[0], -1, 0, &none, nullptr);
          ncclCommSplit(comms[1], 0, 0, &child, nullptr);
        }) == ncclSuccess);
  int device = -1;
  CHECK(ncclCommCuDevice(comms[0], &device) == ncclSuccess && device == 5);
  CHECK(ncclCommCuDevice(child, &device) == ncclSuccess && device == 3);

  ncclWindow_t window;
  void* found = nullptr;
  CHECK(ncclCommWindowRegister(child, &device, sizeof device, &window, 0) == ncclSuccess);
  CHECK(ncclWinGetUserPtr(child, window, &found) == ncclSuccess && found == &device);
  CHECK(ncclWinGetUserPtr(comms[0], window, &found) == ncclInvalidArgument);

  const auto stat = [&](ncclCommMemStat_t which) {
    uint64_t value = 99;
    return ncclCommMemStats(child, which, &value) == ncclSuccess ? value : 99;
  };
  CHECK(ncclCommSuspend(child, 1) == ncclSuccess && stat(ncclStatGpuMemSuspended) == 1);
  CHECK(stat(ncclStatGpuMemTotal) == 0 && stat(ncclCommMemStat_t(4)) == 99);
  CHECK(ncclCommResume(child) == ncclSuccess && stat(ncclStatGpuMemSuspended) == 0);

  const ncclTeam_t world = ncclTeamWorld(comms[1]), own = ncclTeamLsa(comms[1]);
  CHECK(world.nRanks == 2 && world.rank == 1 && own.nRanks == 1);
  CHECK(ncclTeamRankToWorld(comms[1], world, 0) == 0 && ncclTeamRankToWorld(comms[1], own, 0) == 1);
  for (ncclComm_t comm : {comms[0], comms[1], child}) ncclCommDestroy(comm);
}

TEST(init_takes_several_ids) {
  ncclUniqueId ids[] = {new_id(), new_id()};
  in_threads(3, [&](int rank) {
    ncclComm_t comm;
    for (const int count : {0, 4}) {
      CHECK(ncclCommInitRankScalable(&comm, 3, rank, count, ids, nullptr) == ncclInvalidArgument);
    }
    CHECK(ncclCommInitRankScalable(&comm, 3, rank, 2, ids, nullptr) == ncclSuccess);
    int value = rank + 1;
    CHECK(begin_sum(comm, value) == ncclSuccess && value == 6);
    ncclCommDestroy(comm);
  });
}

TEST(an_unsupported_call_drops_its_group_and_leaves_none_open) {
  const World world(2);
  int value = 1;
  CHECK(in_group([&] {
          begin_sum(world[0], value);
          ncclSignal(1, 0, 0, 0, world[0], nullptr);
        }) == ncclInvalidUsage);
  CHECK(contains(ncclGetLastError(world[0]), "ncclSignal"));
  CHECK(ncclGroupStart() == ncclSuccess && begin_sum(world[0], value) == ncclSuccess);
  CHECK(ncclGroupSimulateEnd(nullptr) == ncclInvalidUsage);
  CHECK(contains(ncclGetLastError(nullptr), "ncclGroupSimulateEnd"));
  CHECK(ncclGroupEnd() == ncclInvalidUsage && poll(world[0]) == ncclSuccess);
}

TEST(init_refuses_a_misspelt_simd_level) {
  Child child([] {
    ::setenv("STATELESS_PG_SIMD", "avx-2", 1);
    ncclComm_t comm;
    CHECK(ncclCommInitRank(&comm, 1, new_id(), 0) == ncclInvalidArgument && !comm);
    CHECK(contains(ncclGetLastError(nullptr), "STATELESS_PG_SIMD must be scalar, baseline"));
  });
  CHECK(child.succeeds());
}

// Both of the next two compare with the 45 ms that an undisturbed poll sleeps. They take the best
// of several tries, as a busy machine can delay any one of them.

TEST(a_signal_ends_a_poll_early) {
  const World world(2);
  int value = 0;
  CHECK(begin_sum(world[0], value) == ncclInProgress);
  std::signal(SIGUSR1, [](int) {});
  double best = 1;
  for (int attempt = 0; attempt < 100 && best > 0.03; ++attempt) {
    std::thread interrupter([target = pthread_self()] {
      std::this_thread::sleep_for(std::chrono::milliseconds(3));
      pthread_kill(target, SIGUSR1);
    });
    const Stopwatch watch;
    CHECK(poll(world[0]) == ncclInProgress);
    best = std::min(best, watch.seconds());
    interrupter.join();
  }
  CHECK(best <= 0.03);
}

TEST(a_peers_arrival_wakes_a_sleeper) {
  const World world(2), other(2);
  const std::function<ncclResult_t(int, std::vector<int>&)> calls[] = {
      [&](int rank, auto& data) { return begin_sum(world[rank], data[0]); },
      [&](int rank, auto& data) {
        return rank ? begin_send(world[1], data, 0) : begin_recv(world[0], data, 1);
      },
      [&](int rank, auto& data) {
        return rank ? begin_recv(world[1], data, 0) : begin_send(world[0], data, 1);
      },
      // Rank 0 sleeps on two communicators, and is needed first on the second.
      [&](int rank, auto& data) {
        if (rank == 0) {
          return in_group([&] {
            begin_send(world[0], data, 1);
            begin_send(other[0], data, 1);
          });
        }
        CHECK(finish(other[1], begin_recv(other[1], data, 0)) == ncclSuccess);
        return begin_recv(world[1], data, 0);
      }};
  for (const auto& call : calls) {
    double best = 1;
    for (int attempt = 0; attempt < 100 && best > 0.03; ++attempt) {
      std::vector<std::vector<int>> data(2, std::vector<int>(140'000));
      const Stopwatch watch;
      in_threads(2, [&](int rank) {
        std::this_thread::sleep_for(std::chrono::milliseconds(10 * rank));
        CHECK(finish(world[rank], call(rank, data[rank])) == ncclSuccess);
      });
      best = std::min(best, watch.seconds());
    }
    CHECK(best <= 0.03);
  }
}
