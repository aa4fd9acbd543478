#include "tests/harness.h"
#include "tests/ranks.h"

using namespace test;

namespace {

constexpr int kColors[] = {5, 0, -1, 5, 5, 9};
constexpr int kKeys[] = {1, 0, 0, -3, 1, 0};
// For each rank of the parent: its new rank, the new size, and the sum of its siblings' old ranks.
constexpr int kRanks[] = {1, 0, 0, 0, 2, 0};
constexpr int kSizes[] = {3, 1, 0, 3, 3, 1};
constexpr int kSums[] = {7, 1, 0, 7, 7, 5};

void check_seat(ncclComm_t child, int old_rank) {
  CHECK(!child == (kColors[old_rank] < 0));
  int rank, size;
  if (!child) return;
  CHECK(ncclCommUserRank(child, &rank) == ncclSuccess && rank == kRanks[old_rank]);
  CHECK(ncclCommCount(child, &size) == ncclSuccess && size == kSizes[old_rank]);
}

}  // namespace

TEST(a_split_orders_by_key_and_its_children_outlive_the_parent) {
  const Resources before = Resources::now();
  for (const bool blocking : {false, true}) {
    const ncclUniqueId id = new_id();
    in_threads(6, [&](int rank) {
      ncclComm_t parent = blocking ? nullptr : join(id, rank, 6), child;
      if (blocking) CHECK(ncclCommInitRank(&parent, 6, id, rank) == ncclSuccess);
      const ncclResult_t started =
          ncclCommSplit(parent, kColors[rank], kKeys[rank], &child, nullptr);
      // Either handle carries the split on.
      CHECK((blocking ? started : finish(rank % 2 ? child : parent, started)) == ncclSuccess);
      check_seat(child, rank);
      int value = 1;
      CHECK(finish(parent, begin_sum(parent, value)) == ncclSuccess && value == 6);
      ncclCommDestroy(parent);
      if (!child) return;
      value = rank;
      CHECK(finish(child, begin_sum(child, value)) == ncclSuccess && value == kSums[rank]);
      ncclCommDestroy(child);
    });
  }
  CHECK(Resources::now() == before);
}

TEST(one_thread_can_split_every_rank_twice_in_a_group) {
  ncclComm_t parents[6], children[12];
  CHECK(ncclCommInitAll(parents, 6, nullptr) == ncclSuccess);
  CHECK(in_group([&] {
          for (int i = 0; i < 12; ++i) {
            CHECK(ncclCommSplit(parents[i % 6], kColors[i % 6], kKeys[i % 6], &children[i],
                                nullptr) == 0);
          }
        }) == ncclSuccess);
  for (int i = 0; i < 12; ++i) check_seat(children[i], i % 6);
  for (ncclComm_t comm : children) ncclCommDestroy(comm);
  for (ncclComm_t comm : parents) ncclCommDestroy(comm);
}

TEST(a_config_decides_whether_the_child_blocks) {
  ncclComm_t parents[2], children[2];
  ncclConfig_t config{sizeof config, 0xcafebeef, 21800, 0};
  CHECK(ncclCommInitAll(parents, 2, nullptr) == ncclSuccess);
  in_threads(2, [&](int rank) {
    CHECK(ncclCommSplit(parents[rank], 0, 0, &children[rank], &config) == ncclSuccess);
  });
  int value = 0;
  CHECK(begin_sum(children[0], value) == ncclInProgress);
  for (ncclComm_t comm : {parents[0], parents[1], children[0], children[1]}) ncclCommAbort(comm);
}

TEST(a_split_that_cannot_finish_fails_its_child) {
  int value = 0;
  ncclComm_t child;
  World mismatched(2);
  CHECK(ncclCommSplit(mismatched[0], -2, 0, &child, nullptr) == ncclInvalidArgument && !child);
  CHECK(ncclCommSplit(mismatched[0], 0, 0, &child, nullptr) == ncclInProgress);
  CHECK(diagnose(mismatched[0]) == Diagnosis{statelessWaiting, {1}});
  CHECK(ncclCommCount(child, &value) == ncclInvalidArgument);
  CHECK(begin_sum(mismatched[1], value) == ncclInvalidUsage && finish(child) == ncclInvalidUsage);
  CHECK(contains(ncclGetLastError(child), "rank 0 called split() but"));
  ncclCommDestroy(child);

  World orphaned(2);
  CHECK(ncclCommSplit(orphaned[0], 0, 0, &child, nullptr) == ncclInProgress);
  orphaned.destroy(0);
  CHECK(finish(child) == ncclInvalidUsage);
  ncclCommDestroy(child);
}
