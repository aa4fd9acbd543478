#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>

#include "tests/harness.h"
#include "tests/ranks.h"

using namespace test;

namespace {

// Carries one number between processes.
class Pipe {
 public:
  Pipe() { CHECK(pipe(fds_) == 0); }
  ~Pipe() {
    for (const int fd : fds_) close(fd);
  }
  void send(int value = 0) const { CHECK(write(fds_[1], &value, sizeof value) > 0); }
  int receive() const {
    int value;
    CHECK(read(fds_[0], &value, sizeof value) > 0);
    return value;
  }

 private:
  int fds_[2];
};

void check_lost(ncclComm_t comm, ncclResult_t started, int rank) {
  const Stopwatch watch;
  CHECK(finish(comm, started) == ncclRemoteError && watch.seconds() < 1);
  CHECK(diagnose(comm) == Diagnosis{statelessPeerLost, {rank}});
  ncclCommAbort(comm);
}

}  // namespace

TEST(a_peer_killed_inside_a_call_is_lost_while_another_is_late) {
  const ncclUniqueId id = new_id();
  const Pipe entered;
  int value = 0;
  Child late([&] {
    join(id, 2, 3);
    pause();
  });
  Child victim([&] {
    ncclComm_t comm = join(id, 0, 3);
    begin_sum(comm, value);
    entered.send();
    finish(comm);
  });
  ncclComm_t comm = join(id, 1, 3);
  entered.receive();
  CHECK(begin_sum(comm, value) == ncclInProgress);
  victim.kill();
  check_lost(comm, ncclInProgress, 0);
}

TEST(a_peer_killed_during_a_long_transfer_is_lost) {
  const ncclUniqueId id = new_id();
  std::vector<char> data(8 << 20);
  const auto start = [&](ncclComm_t comm) {
    return ncclAllReduce(data.data(), data.data(), data.size(), ncclInt8, ncclSum, comm, nullptr);
  };
  const Pipe entered;
  Child victim([&] {
    CHECK(start(join(id, 1, 2)) == ncclInProgress);
    entered.send();
    pause();
  });
  ncclComm_t comm = join(id, 0, 2);
  entered.receive();
  CHECK(start(comm) == ncclInProgress);
  victim.kill();
  check_lost(comm, ncclInProgress, 1);
}

TEST(a_peer_that_exits_after_a_call_fails_only_the_next) {
  const ncclUniqueId id = new_id();
  const Pipe go;
  int value = 1;
  Child peer([&] {
    ncclComm_t comm = join(id, 0, 2);
    go.receive();
    CHECK(begin_sum(comm, value) == ncclSuccess);
  });
  ncclComm_t comm = join(id, 1, 2);
  CHECK(begin_sum(comm, value) == ncclInProgress);
  go.send();
  CHECK(peer.succeeds() && poll(comm) == ncclSuccess && value == 2);
  check_lost(comm, begin_sum(comm, value), 0);
}

TEST(a_send_that_returned_completes_after_the_sender_is_killed) {
  const ncclUniqueId id = new_id();
  const Pipe go;
  const std::vector<int> sent = pattern(50'000, 1);
  Child sender([&] {
    ncclComm_t comm = join(id, 0, 2);
    go.receive();
    CHECK(finish(comm, begin_send(comm, sent, 1)) == ncclSuccess);
    raise(SIGKILL);
  });
  ncclComm_t comm = join(id, 1, 2);
  std::vector<int> data(sent.size());
  CHECK(begin_recv(comm, data, 0) == ncclInProgress);
  go.send();
  CHECK(!sender.succeeds() && finish(comm) == ncclSuccess && data == sent);
  check_lost(comm, begin_recv(comm, data, 0), 0);
}

TEST(a_transfer_blames_only_the_killed_peer_that_it_needs) {
  for (const bool sends : {false, true}) {
    const ncclUniqueId id = new_id();
    const Pipe entered;
    std::vector<int> small(1), large(1 << 20);
    Child bystander([&] {
      join(id, 2, 3);
      raise(SIGKILL);
    });
    Child victim([&] {
      ncclComm_t comm = join(id, 1, 3);
      usleep(200'000);  // long enough for rank 0 to notice the other death
      CHECK(finish(comm, begin_send(comm, small, 0)) == ncclSuccess);
      sends ? begin_recv(comm, large, 0) : begin_send(comm, large, 0);
      entered.send();
      pause();
    });
    ncclComm_t comm = join(id, 0, 3);
    CHECK(finish(comm, begin_recv(comm, small, 1)) == ncclSuccess);
    entered.receive();
    CHECK((sends ? begin_send(comm, large, 1) : begin_recv(comm, large, 1)) == ncclInProgress);
    victim.kill();
    check_lost(comm, ncclInProgress, 1);
  }
}

TEST(a_rank_killed_halfway_through_a_split_is_lost_to_its_siblings) {
  for (const int key : {-1, 1}) {
    const ncclUniqueId id = new_id();
    const Pipe entered;
    ncclComm_t child;
    Child victim([&] {
      CHECK(ncclCommSplit(join(id, 1, 2), 0, key, &child, nullptr) == ncclInProgress);
      entered.send();
      pause();
    });
    ncclComm_t parent = join(id, 0, 2);
    entered.receive();
    CHECK(ncclCommSplit(parent, 0, 0, &child, nullptr) == ncclInProgress);
    victim.kill();
    check_lost(child, ncclInProgress, key < 0 ? 0 : 1);
    ncclCommAbort(parent);
  }
}

TEST(a_frozen_peer_is_late_and_not_lost_and_costs_no_cpu) {
  const ncclUniqueId id = new_id();
  int value = 1;
  Child peer([&] {
    ncclComm_t comm = join(id, 1, 2);
    raise(SIGSTOP);
    CHECK(finish(comm, begin_sum(comm, value)) == ncclSuccess);
  });
  ncclComm_t comm = join(id, 0, 2);
  waitpid(peer.pid(), nullptr, WUNTRACED);
  CHECK(begin_sum(comm, value) == ncclInProgress);
  const std::clock_t cpu_before = std::clock();
  for (const Stopwatch watch; watch.seconds() < 0.5;) CHECK(poll(comm) == ncclInProgress);
  CHECK(std::clock() - cpu_before < CLOCKS_PER_SEC / 20);
  CHECK(diagnose(comm) == Diagnosis{statelessWaiting, {1}});
  kill(peer.pid(), SIGCONT);
  CHECK(finish(comm) == ncclSuccess && value == 2 && peer.succeeds());
  ncclCommDestroy(comm);
}

TEST(a_forked_child_does_not_hide_its_parents_death) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // so that the orphan is ours to reap
  const ncclUniqueId id = new_id();
  const Pipe forked;
  Child victim([&] {
    join(id, 1, 2);
    if (fork() == 0) {
      alarm(30);
      forked.send(getpid());
    }
    pause();
  });
  ncclComm_t comm = join(id, 0, 2);
  const pid_t orphan = forked.receive();
  victim.kill();
  int value = 0;
  check_lost(comm, begin_sum(comm, value), 1);
  kill(orphan, SIGKILL);
  waitpid(orphan, nullptr, 0);
}

TEST(a_forked_child_inherits_nothing_and_can_join_its_parent) {
  const Resources before = Resources::now();
  const ncclUniqueId id = new_id();
  ncclComm_t comm = begin_init(id, 0, 2);
  int value = 1;
  Child child([&] {
    CHECK(Resources::now() == before);
    ncclComm_t own = join(id, 1, 2);
    CHECK(begin_sum(comm, value) == ncclInvalidArgument && ncclCommAbort(comm) == ncclSuccess);
    CHECK(finish(own, begin_sum(own, value)) == ncclSuccess);
  });
  CHECK(finish(comm) == ncclSuccess && finish(comm, begin_sum(comm, value)) == ncclSuccess);
  CHECK(value == 2 && child.succeeds());
  ncclCommDestroy(comm);
}
