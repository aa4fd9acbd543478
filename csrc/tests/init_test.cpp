#include <sys/resource.h>

#include <thread>

#include "tests/harness.h"
#include "tests/ranks.h"

using namespace test;

namespace {

// Polls both until rank 0 has answered the other, whose diagnosis then stops naming rank 0.
void admit(ncclComm_t zero, ncclComm_t other) {
  while (diagnose(other) == Diagnosis{statelessWaiting, {0}}) {
    poll(zero);
    poll(other);
  }
}

void check_refused(ncclComm_t comm, const char* reason) {
  CHECK(finish(comm) == ncclInvalidUsage);
  context = ncclGetLastError(comm);
  CHECK(contains(context, reason));
  ncclCommAbort(comm);
}

}  // namespace

TEST(blocking_communicators_work_when_rank_0_is_last) {
  const ncclUniqueId id = new_id();
  in_threads(3, [&](int rank) {
    const auto delay = std::chrono::milliseconds(rank == 0 ? 100 : 0);
    ncclComm_t comm;
    int value = rank, size, own;
    std::this_thread::sleep_for(delay);
    CHECK(ncclCommInitRank(&comm, 3, id, rank) == ncclSuccess);
    CHECK(ncclCommCount(comm, &size) == ncclSuccess && size == 3);
    CHECK(ncclCommUserRank(comm, &own) == ncclSuccess && own == rank);
    std::this_thread::sleep_for(delay);
    CHECK(begin_sum(comm, value) == ncclSuccess && value == 3);
    CHECK(ncclCommFinalize(comm) == ncclSuccess && ncclCommDestroy(comm) == ncclSuccess);
  });
}

TEST(a_pending_init_names_the_missing_and_can_be_aborted_without_a_trace) {
  const Resources before = Resources::now();
  for (const int quitter : {0, 1}) {
    const ncclUniqueId id = new_id();
    ncclComm_t comms[2];
    comms[1] = begin_init(id, 1, 4);
    CHECK(diagnose(comms[1]) == Diagnosis{statelessWaiting, {0}});
    comms[0] = begin_init(id, 0, 4);
    admit(comms[0], comms[1]);
    for (ncclComm_t comm : comms) CHECK(diagnose(comm) == Diagnosis{statelessWaiting, {2, 3}});
    ncclCommAbort(comms[quitter]);
    CHECK(finish(comms[1 - quitter]) == ncclRemoteError);
    CHECK(diagnose(comms[1 - quitter]) == Diagnosis{statelessAborted, {quitter}});
    ncclCommDestroy(comms[1 - quitter]);
  }
  ncclCommAbort(begin_init(new_id(), 0, 2));
  ncclCommAbort(begin_init(new_id(), 1, 2));
  CHECK(Resources::now() == before);
}

TEST(a_rank_that_leaves_before_its_answer_is_read_or_sent_is_lost) {
  for (const int quitter : {0, 1}) {
    const ncclUniqueId id = new_id();
    ncclComm_t comms[] = {begin_init(id, 0, 2), begin_init(id, 1, 2)};
    if (quitter == 1) poll(comms[0]);
    ncclCommDestroy(comms[quitter]);
    CHECK(finish(comms[1 - quitter]) == ncclRemoteError);
    CHECK(diagnose(comms[1 - quitter]) == Diagnosis{statelessPeerLost, {quitter}});
    ncclCommDestroy(comms[1 - quitter]);
  }
}

TEST(a_rank_claimed_twice_fails_everyone) {
  const ncclUniqueId id = new_id();
  ncclComm_t comms[] = {begin_init(id, 0, 3), begin_init(id, 1, 3), begin_init(id, 1, 3)};
  check_refused(begin_init(id, 0, 3), "rank 0 was claimed twice");
  for (ncclComm_t comm : comms) check_refused(comm, "rank 1 was claimed twice");
}

TEST(differing_sizes_fail_everyone) {
  const ncclUniqueId id = new_id();
  ncclComm_t comms[] = {begin_init(id, 0, 2), begin_init(id, 2, 3)};
  for (ncclComm_t comm : comms) check_refused(comm, "nranks=2 but rank 2 has nranks=3");
}

TEST(a_surplus_rank_or_a_wrong_secret_fails_alone) {
  const ncclUniqueId id = new_id();
  ncclUniqueId wrong = id;
  wrong.internal[40] ^= 1;
  ncclComm_t zero = begin_init(id, 0, 2), stranger = begin_init(wrong, 1, 2);
  ncclComm_t one = begin_init(id, 1, 2);
  admit(zero, one);
  check_refused(stranger, "unique id differs");
  CHECK(finish(zero) == ncclSuccess && finish(one) == ncclSuccess);
  for (const int rank : {0, 1}) check_refused(begin_init(id, rank, 2), "claimed twice");
  int values[] = {1, 2};
  CHECK(begin_sum(zero, values[0]) == ncclInProgress && begin_sum(one, values[1]) == ncclSuccess);
  ncclCommDestroy(zero);
  ncclCommDestroy(one);
}

TEST(memory_is_bounded_and_everything_is_released) {
  const Resources before = Resources::now();
  for (const size_t size : {1, 2, 5, 16}) {
    {
      World world(size);
      const size_t mapped = Resources::now().mapped_bytes;
      CHECK(mapped > 0 && mapped <= size * (8 << 20));
      world.abort(0);
    }
    CHECK(Resources::now() == before);
  }
}

#if !defined(__SANITIZE_ADDRESS__)  // the sanitizers need descriptors of their own
TEST(running_out_of_descriptors_is_a_system_error) {
  rlimit usual;
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit none{0, usual.rlim_max};
  ncclComm_t comm;
  setrlimit(RLIMIT_NOFILE, &none);
  const ncclResult_t result = ncclCommInitRank(&comm, 2, new_id(), 0);
  setrlimit(RLIMIT_NOFILE, &usual);
  CHECK(result == ncclSystemError && !comm);
  CHECK(contains(ncclGetLastError(nullptr), "Too many open files"));
}
#endif
