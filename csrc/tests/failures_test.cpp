#include <random>
#include <thread>

#include "tests/harness.h"
#include "tests/ranks.h"

using namespace test;

namespace {

using Start = std::function<ncclResult_t(ncclComm_t, const char* in, char* out)>;

Start all_reduce(size_t count, ncclDataType_t dtype, ncclRedOp_t op = ncclSum,
                 const char* label = "") {
  return [=](ncclComm_t comm, const char* in, char* out) {
    CHECK(statelessCommLabelNextCall(comm, label) == ncclSuccess);
    return ncclAllReduce(in, out, count, dtype, op, comm, nullptr);
  };
}

Start broadcast(size_t count, int root) {
  return [=](ncclComm_t comm, const char* in, char* out) {
    return ncclBroadcast(in, out, count, ncclInt8, root, comm, nullptr);
  };
}

// Rank 1 makes the odd call, and ranks 0 and 2 the usual one. Returns rank 2's error text.
std::string check_mismatch(const Start& usual, const Start& odd) {
  const World world(3);
  const std::string input(1 << 20, 1), blank(1 << 20, 2);
  std::vector<std::string> outputs(3, blank);
  CHECK(usual(world[0], input.data(), outputs[0].data()) == ncclInProgress);
  // Rank 2 is late, and the others do not wait for it.
  CHECK(finish(world[1], odd(world[1], input.data(), outputs[1].data())) == ncclInvalidUsage);
  CHECK(poll(world[0]) == ncclInvalidUsage);
  CHECK(usual(world[2], input.data(), outputs[2].data()) == ncclInvalidUsage);
  const std::string text = ncclGetLastError(world[2]);
  for (int rank = 0; rank < 3; ++rank) {
    int value = 0;
    CHECK(begin_sum(world[rank], value) == ncclInvalidUsage);
    CHECK(diagnose(world[rank]) == Diagnosis{statelessMismatch, {0, 1}});
    CHECK(outputs[rank] == blank && ncclGetLastError(world[rank]) == text);
  }
  return context = text;
}

}  // namespace

TEST(a_mismatch_shows_both_calls_on_every_rank_and_writes_nothing) {
  CHECK(check_mismatch(all_reduce(4, ncclFloat16), all_reduce(4, ncclFloat32)) ==
        "rank 0 called all_reduce(count=4, dtype=float16, op=sum) but "
        "rank 1 called all_reduce(count=4, dtype=float32, op=sum)");
  CHECK(contains(check_mismatch(all_reduce(4, ncclInt8), all_reduce(0, ncclInt8)), "count=0"));
  CHECK(contains(check_mismatch(all_reduce(1 << 20, ncclInt8), all_reduce(4, ncclInt8)), "=4"));
  CHECK(contains(check_mismatch(all_reduce(4, ncclInt8), all_reduce(4, ncclInt8, ncclMax)), "max"));
  CHECK(contains(check_mismatch(broadcast(4, 0), broadcast(4, 1)), "dtype=int8, root=1"));
  CHECK(contains(check_mismatch(broadcast(4, 0), all_reduce(4, ncclInt8)), "called broadcast("));
}

TEST(a_mismatch_fails_ranks_that_arrive_together) {
  for (int round = 0; round < rounds(50); ++round) {
    const World world(3);
    in_threads(3, [&](int rank) {
      char in[8] = {1}, out[8] = {};
      const Start start = all_reduce(rank == round % 3 ? 8 : 4, ncclInt8);
      CHECK(finish(world[rank], start(world[rank], in, out)) == ncclInvalidUsage && out[0] == 0);
    });
  }
}

TEST(a_label_is_compared_for_one_call) {
  const Start complex = all_reduce(4, ncclFloat32, ncclSum, "complex64");
  CHECK(contains(check_mismatch(complex, all_reduce(4, ncclFloat32)), "dtype=complex64"));
  CHECK(contains(check_mismatch(complex, all_reduce(4, ncclFloat32, ncclSum, "other")), "=other"));

  const World world(2);
  in_threads(2, [&](int rank) {
    char data[16] = {};
    int value = 1;
    CHECK(finish(world[rank], complex(world[rank], data, data)) == ncclSuccess);
    if (rank == 0) statelessCommLabelNextCall(world[0], "int32");
    CHECK(finish(world[rank], begin_sum(world[rank], value)) == ncclSuccess && value == 2);
  });
}

TEST(a_description_is_compared_to_its_last_byte_and_shown_verbatim) {
  const auto compare = [](std::string text) -> Start {
    return [=](ncclComm_t comm, const char*, char*) {
      return statelessCommCompare(comm, text.c_str());
    };
  };
  CHECK(check_mismatch(compare("gather(sizes=[1, 2])"), all_reduce(4, ncclInt8)) ==
        "rank 0 called gather(sizes=[1, 2]) but "
        "rank 1 called all_reduce(count=4, dtype=int8, op=sum)");
  const std::string stem(254, 'x');
  CHECK(check_mismatch(compare(stem + "a"), compare(stem + "b")) ==
        "rank 0 called " + stem + "a but rank 1 called " + stem + "b");

  const World world(2);
  CHECK(statelessCommCompare(world[0], (stem + "ab").c_str()) == ncclInvalidArgument);
  CHECK(statelessCommCompare(world[0], "") == ncclInProgress);
  CHECK(statelessCommCompare(world[1], "") == ncclSuccess && poll(world[0]) == ncclSuccess);
}

TEST(a_wait_names_the_ranks_that_have_not_entered) {
  const World world(4);
  int values[] = {1, 2, 3, 4};
  CHECK(diagnose(world[0]) == Diagnosis{statelessNothing, {}});
  for (const int rank : {0, 2}) CHECK(begin_sum(world[rank], values[rank]) == ncclInProgress);
  CHECK(diagnose(world[0]) == Diagnosis{statelessWaiting, {1, 3}});
  for (const int rank : {1, 3}) begin_sum(world[rank], values[rank]);
  for (int rank = 0; rank < 4; ++rank) CHECK(poll(world[rank]) == 0 && values[rank] == 10);
}

TEST(a_call_that_returned_on_one_rank_completes_on_all) {
  for (const auto leave : {&World::abort, &World::destroy}) {
    World world(2);
    int values[] = {7, 0};
    const auto start = [&](int rank) {
      return ncclBroadcast(&values[rank], &values[rank], 1, ncclInt32, 0, world[rank], nullptr);
    };
    CHECK(start(1) == ncclInProgress && start(0) == ncclSuccess);
    (world.*leave)(0);
    CHECK(poll(world[1]) == ncclSuccess && poll(world[1]) == ncclSuccess && values[1] == 7);
    CHECK(finish(world[1], start(1)) == ncclRemoteError);
    const int kind = leave == &World::abort ? statelessAborted : statelessPeerLost;
    CHECK(diagnose(world[1]) == Diagnosis{kind, {0}});
  }
}

TEST(a_peer_that_leaves_inside_a_call_fails_it_even_for_a_late_rank) {
  for (const auto leave : {&World::abort, &World::destroy}) {
    World world(3);
    int values[3] = {};
    for (const int rank : {0, 1}) CHECK(begin_sum(world[rank], values[rank]) == ncclInProgress);
    (world.*leave)(1);
    CHECK(poll(world[0]) == ncclRemoteError);
    CHECK(begin_sum(world[2], values[2]) == ncclRemoteError);
    CHECK(diagnose(world[2]).ranks == std::vector<int>{1});
    CHECK(contains(ncclGetLastError(world[2]), "rank 1 "));
  }
}

TEST(ranks_agree_on_the_last_call_whenever_one_leaves) {
  std::mt19937 random(1);
  for (int round = 0; round < rounds(500); ++round) {
    const int size = round < rounds(300) ? 3 : 2;
    World world(size);
    const int quitter = round / 4 % size, calls = random() % (kSanitized ? 4 : 20);
    const size_t count = round % 4 == 0 ? 200'000 : 1;
    std::vector<int> completed(size);
    in_threads(size, [&](int rank) {
      for (;; ++completed[rank]) {
        if (rank == quitter && completed[rank] == calls) break;
        std::vector<int> data(count, 1);
        const ncclResult_t started = ncclAllReduce(data.data(), data.data(), count, ncclInt32,
                                                   ncclSum, world[rank], nullptr);
        if (finish(world[rank], started) != ncclSuccess) break;
        CHECK(data.front() == size && data.back() == size);
      }
      if (rank != quitter) CHECK(diagnose(world[rank]).ranks == std::vector<int>{quitter});
      round % 2 ? world.abort(rank) : world.destroy(rank);
    });
    CHECK(completed == std::vector<int>(size, calls));
  }
}

TEST(an_abort_that_races_with_the_last_arrival_has_one_outcome) {
  for (int delay = 0; delay < 400; delay += 400 / rounds(100)) {
    World world(3);
    int values[3] = {};
    ncclResult_t results[3];
    CHECK(begin_sum(world[0], values[0]) == ncclInProgress);
    in_threads(3, [&](int rank) {
      std::this_thread::sleep_for(std::chrono::microseconds(rank == 0 ? delay : 100));
      if (rank == 0) return world.abort(0);
      results[rank] = finish(world[rank], begin_sum(world[rank], values[rank]));
    });
    CHECK(results[1] == results[2]);
  }
}

TEST(the_root_cause_outranks_what_follows_from_it) {
  int value = 0;
  World lost(3);
  lost.destroy(2);
  lost.abort(1);
  CHECK(begin_sum(lost[0], value) == ncclRemoteError);
  CHECK(diagnose(lost[0]) == Diagnosis{statelessPeerLost, {2}});

  World aborted(4);
  aborted.abort(2);
  aborted.destroy(1);
  aborted.abort(3);
  CHECK(begin_sum(aborted[0], value) == ncclRemoteError);
  CHECK(diagnose(aborted[0]) == Diagnosis{statelessAborted, {2}});
}
