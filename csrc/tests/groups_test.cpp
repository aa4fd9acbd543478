#include <thread>

#include "tests/harness.h"
#include "tests/ranks.h"

using namespace test;

TEST(only_the_outermost_end_launches_and_depth_is_per_thread) {
  const World world(1);
  std::vector<int> sent = {7}, data = {0};
  CHECK(ncclGroupEnd() == ncclInvalidUsage && in_group([] {}) == ncclSuccess);
  CHECK(in_group([&] {
          CHECK(in_group([&] { CHECK(begin_recv(world[0], data, 0) == ncclSuccess); }) == 0);
          CHECK(in_group([&] { CHECK(begin_send(world[0], sent, 0) == ncclSuccess); }) == 0);
          in_threads(1, [&](int) {
            CHECK(ncclGroupEnd() == ncclInvalidUsage);
            CHECK(begin_sum(world[0], data[0]) == ncclInvalidArgument);
          });
          CHECK(poll(world[0]) == ncclInProgress && data[0] == 0);
        }) == ncclSuccess);
  CHECK(data == sent);
}

TEST(an_all_to_all_runs_beside_collectives_whatever_the_order_of_its_calls) {
  for (const auto& [size, count] : {std::pair{1, 9}, {2, 400'001}, {5, 150'001}, {48, 60}}) {
    const World world(size);
    in_threads(size, [&, size = size, count = count](int rank) {
      ncclComm_t comm = world[rank];
      std::vector<std::vector<int>> sent, received;
      int value = 1;
      const auto collectives = [&] {
        for (int i = 0; i < 2; ++i) CHECK(begin_sum(comm, value) == ncclSuccess);
      };
      const ncclResult_t ended = in_group([&] {
        if (rank % 2) collectives();
        // Three messages for each peer, of which the second is empty.
        for (int i = 0; i < 3 * size; ++i) {
          sent.push_back(pattern(i % 3 == 1 ? 0 : count, 1000 * rank + i));
          CHECK(begin_send(comm, sent.back(), i / 3) == ncclSuccess);
        }
        for (int i = 0; i < 3 * size; ++i) {
          CHECK(begin_recv(comm, received.emplace_back(sent[i].size()), i / 3) == ncclSuccess);
        }
        if (rank % 2 == 0) collectives();
      });
      CHECK(finish(comm, ended) == ncclSuccess && value == size * size);
      for (int i = 0; i < 3 * size; ++i) {
        CHECK(received[i] == pattern(sent[i].size(), 1000 * (i / 3) + 3 * rank + i % 3));
      }
    });
  }
}

TEST(a_ring_across_communicators_ends_when_only_one_of_them_is_polled) {
  const World left(3), right(3);
  in_threads(3, [&](int rank) {
    const int before = (rank + 2) % 3, after = (rank + 1) % 3;
    const std::vector<int> sent = pattern(500'000, rank);
    std::vector<int> data(sent.size());
    std::this_thread::sleep_for(std::chrono::milliseconds(20 * rank));
    const ncclResult_t ended = in_group([&] {
      begin_send((rank == 0 ? left : right)[rank], sent, after);
      begin_recv((before == 0 ? left : right)[rank], data, before);
    });
    CHECK(finish(right[rank], ended) == ncclSuccess && data == pattern(sent.size(), before));
    CHECK(poll(left[rank]) == ncclSuccess);
  });
}

TEST(the_members_of_a_pending_group_can_be_polled_and_aborted_by_other_threads) {
  World first(2), second(2);
  std::vector<int> a(1), b(1);
  CHECK(in_group([&] {
          begin_recv(first[0], a, 1);
          begin_recv(second[0], b, 1);
        }) == ncclInProgress);
  CHECK(begin_send(first[1], {7}, 0) == ncclSuccess && poll(first[0]) == ncclInProgress);
  CHECK(begin_send(first[0], a, 1) == ncclInvalidArgument);
  in_threads(2, [&](int index) {
    if (index == 0) return CHECK(finish(first[0]) == ncclSuccess && a[0] == 7);
    CHECK(poll(second[0]) == ncclInProgress);
    CHECK(diagnose(second[0]) == Diagnosis{statelessWaiting, {1}});
    second.abort(0);
  });
}

TEST(one_thread_can_make_and_drive_every_rank) {
  const Resources before = Resources::now();
  for (const bool all_at_once : {false, true}) {
    ncclComm_t comms[4];
    const ncclUniqueId id = new_id();
    CHECK((all_at_once ? ncclCommInitAll(comms, 4, nullptr) : in_group([&] {
            for (const int rank : {2, 3, 0, 1}) {
              CHECK(ncclCommInitRank(&comms[rank], 4, id, rank) == ncclSuccess);
            }
          })) == ncclSuccess);
    std::vector<std::vector<int>> data(4, std::vector<int>(300'000, 1));
    CHECK(in_group([&] {
            for (int rank = 0; rank < 4; ++rank) {
              int* own = data[rank].data();
              ncclAllReduce(own, own, 300'000, ncclInt32, ncclSum, comms[rank], nullptr);
            }
          }) == ncclSuccess);
    for (const auto& own : data) CHECK(own == std::vector<int>(300'000, 4));
    CHECK(in_group([&] {
            for (ncclComm_t comm : comms) CHECK(ncclCommFinalize(comm) == ncclSuccess);
          }) == ncclSuccess);
    for (ncclComm_t comm : comms) ncclCommDestroy(comm);
  }
  CHECK(Resources::now() == before);
}

TEST(a_refused_call_drops_its_whole_group) {
  const World world(2);
  ncclComm_t blocking, unborn;
  CHECK(ncclCommInitAll(&blocking, 1, nullptr) == ncclSuccess);
  std::vector<int> data(1);
  int values[] = {1, 2};
  const auto with = [&](const std::function<void()>& more) {
    return in_group([&] {
      CHECK(begin_sum(world[0], values[0]) == ncclSuccess);
      more();
    });
  };
  CHECK(with([&] { begin_send(world[0], data, 2); }) == ncclInvalidArgument);
  CHECK(with([&] { begin_sum(blocking, data[0]); }) == ncclInvalidArgument);
  CHECK(with([&] { begin_send(world[0], data, 0); }) == ncclInvalidUsage);
  CHECK(in_group([&] {
          CHECK(ncclCommInitRank(&unborn, 2, new_id(), 0) == ncclSuccess);
          begin_sum(nullptr, data[0]);
        }) == ncclInvalidArgument);
  CHECK(poll(unborn) == ncclInvalidUsage && ncclCommDestroy(unborn) == ncclSuccess);
  in_threads(1, [&](int) {  // the thread ends with its group open
    ncclGroupStart();
    begin_sum(world[0], values[0]);
  });
  CHECK(in_group([&] {
          begin_sum(blocking, data[0]);
          ncclCommDestroy(blocking);
        }) == ncclSuccess);

  CHECK(with([&] { begin_sum(world[1], values[1]); }) != ncclInvalidArgument);
  CHECK(finish(world[0]) == ncclSuccess && values[0] == 3 && values[1] == 3);
}

TEST(labels_and_descriptions_are_captured_when_they_are_queued) {
  const World world(2);
  std::vector<int> data[2] = {{1}, {2}};
  const ncclResult_t ended = in_group([&] {
    for (const int rank : {0, 1}) {
      std::string text = "gather()";
      statelessCommCompare(world[rank], text.c_str());
      text = rank ? "one" : "zero";
      statelessCommLabelNextCall(world[rank], "wide");
      rank ? begin_recv(world[1], data[1], 0) : begin_send(world[0], data[0], 1);
      statelessCommLabelNextCall(world[rank], text.c_str());
    }
  });
  CHECK(finish(world[0], ended) == ncclSuccess && data[1][0] == 1);
}

TEST(a_transfer_to_oneself_may_be_in_place_but_must_match) {
  const World world(1);
  std::vector<int> data = {1, 2}, shorter = {0};
  const auto copy_to = [&](std::vector<int>& target) {
    return in_group([&] {
      begin_send(world[0], data, 0);
      begin_recv(world[0], target, 0);
    });
  };
  CHECK(copy_to(data) == ncclSuccess && data == std::vector<int>{1, 2});
  CHECK(copy_to(shorter) == ncclInvalidUsage && shorter[0] == 0);
  CHECK(contains(ncclGetLastError(world[0]), "but rank 0 called recv(count=1"));
}

TEST(differing_descriptions_outrank_the_transfers_that_differ_with_them) {
  for (int round = 0; round < rounds(50); ++round) {
    const World world(2);
    in_threads(2, [&](int rank) {
      ncclComm_t comm = world[rank];
      std::vector<int> data(rank + 1);
      const ncclResult_t ended = in_group([&] {
        statelessCommCompare(comm, rank ? "b()" : "a()");
        rank ? begin_recv(comm, data, 0) : begin_send(comm, data, 1);
      });
      CHECK(finish(comm, ended) == ncclInvalidUsage);
      CHECK(ncclGetLastError(comm) == std::string("rank 0 called a() but rank 1 called b()"));
    });
  }
}
