#include "tests/harness.h"
#include "tests/ranks.h"

using namespace test;

namespace {

ncclResult_t in_batch(ncclComm_t comm, int& done, const std::function<void()>& queue) {
  CHECK(statelessCommBeginBatch(comm) == ncclSuccess);
  queue();
  return statelessCommEndBatch(comm, &done);
}

void until_done(ncclComm_t comm, const int& done) {
  while (!done) {
    const ncclResult_t result = poll(comm);
    CHECK(result == ncclInProgress || result == ncclSuccess);
  }
}

}  // namespace

TEST(a_send_and_a_receive_that_cross_end_in_batches_of_their_own) {
  const World world(3);
  in_threads(3, [&](int rank) {
    ncclComm_t comm = world[rank];
    const std::vector<int> sent = pattern(900'000, rank);
    std::vector<int> data(sent.size());
    int value = 1, done[3];
    CHECK(in_batch(comm, done[0], [&] { begin_send(comm, sent, (rank + 1) % 3); }) == 0);
    CHECK(in_batch(comm, done[1], [&] { begin_sum(comm, value), begin_sum(comm, value); }) == 0);
    CHECK(in_batch(comm, done[2], [&] { begin_recv(comm, data, (rank + 2) % 3); }) == 0);
    CHECK(finish(comm) == ncclSuccess && done[0] && done[1] && done[2]);
    CHECK(value == 9 && data == pattern(sent.size(), (rank + 2) % 3));
    CHECK(finish(comm, begin_sum(comm, value)) == ncclSuccess && value == 27);
  });
}

TEST(a_batch_ends_while_an_earlier_one_still_waits) {
  const World world(3);
  ncclComm_t comm = world[0];
  std::vector<int> late(1), early(1);
  int first, second;
  CHECK(in_batch(comm, first, [&] { begin_recv(comm, late, 1); }) == ncclSuccess);
  CHECK(in_batch(comm, second, [&] { begin_recv(comm, early, 2); }) == ncclSuccess);
  CHECK(poll(comm) == ncclInProgress && diagnose(comm) == Diagnosis{statelessWaiting, {1, 2}});
  CHECK(begin_send(world[2], {2}, 0) == ncclSuccess);
  until_done(comm, second);
  CHECK(!first && early[0] == 2 && diagnose(comm) == Diagnosis{statelessWaiting, {1}});
  CHECK(begin_send(world[1], {1}, 0) == ncclSuccess);
  CHECK(finish(comm) == ncclSuccess && first && late[0] == 1);
}

TEST(a_batch_that_is_refused_spoils_nothing) {
  const World world(2);
  ncclComm_t comm = world[0];
  std::vector<int> data(1), other(1);
  int done, refused, value = 1;
  CHECK(statelessCommEndBatch(comm, &refused) == ncclInvalidArgument);
  CHECK(in_batch(comm, done, [&] { begin_recv(comm, data, 1); }) == ncclSuccess);
  CHECK(begin_sum(comm, value) == ncclInvalidArgument);
  CHECK(in_batch(comm, refused, [&] { begin_recv(comm, other, 1); }) == ncclInvalidArgument);
  CHECK(in_batch(comm, refused, [&] { begin_send(comm, other, 0); }) == ncclInvalidArgument);
  CHECK(statelessCommBeginBatch(comm) == ncclSuccess);
  CHECK(statelessCommBeginBatch(comm) == ncclInvalidArgument);
  CHECK(statelessCommEndBatch(comm, nullptr) == ncclInvalidArgument);
  CHECK(begin_send(world[1], {7}, 0) == ncclSuccess);
  CHECK(finish(comm) == ncclSuccess && done && !refused && data[0] == 7 && other[0] == 0);
}

TEST(a_batch_whose_peer_aborts_fails_and_is_never_done) {
  World world(2);
  ncclComm_t comm = world[0];
  std::vector<int> data(1);
  int done;
  CHECK(in_batch(comm, done, [&] { begin_recv(comm, data, 1); }) == ncclSuccess);
  world.abort(1);
  CHECK(finish(comm) == ncclRemoteError && !done && diagnose(comm).ranks == std::vector{1});
  CHECK(statelessCommBeginBatch(comm) == ncclRemoteError);
}

TEST(any_thread_may_wake_the_one_that_polls) {
  const World world(2);
  ncclComm_t comm = world[0];
  std::vector<int> data(1);
  int done;
  CHECK(statelessCommWake(nullptr) == ncclInvalidArgument);
  CHECK(in_batch(comm, done, [&] { begin_recv(comm, data, 1); }) == ncclSuccess);
  in_threads(2, [&](int index) {
    if (index == 0) return until_done(comm, done);
    for (int i = 0; i < rounds(2000); ++i) CHECK(statelessCommWake(comm) == ncclSuccess);
    CHECK(begin_send(world[1], {7}, 0) == ncclSuccess);
  });
  CHECK(data[0] == 7);
}
