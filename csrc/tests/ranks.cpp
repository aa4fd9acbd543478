#include "tests/ranks.h"

#include <dirent.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>
#include <utility>

#include "tests/harness.h"

namespace test {

ncclUniqueId new_id() {
  ncclUniqueId id;
  CHECK(ncclGetUniqueId(&id) == ncclSuccess);
  return id;
}

ncclComm_t begin_init(const ncclUniqueId& id, int rank, int size) {
  struct {
    ncclConfig_t start{48, 0xcafebeef, 21800, 0};
    char rest[24] = {};
  } config;
  ncclComm_t comm = nullptr;
  const ncclResult_t result = ncclCommInitRankConfig(&comm, size, id, rank, &config.start);
  CHECK(comm && (result == ncclSuccess || result == ncclInProgress));
  return comm;
}

ncclResult_t poll(ncclComm_t comm) {
  ncclResult_t result;
  CHECK(ncclCommGetAsyncError(comm, &result) == ncclSuccess);
  return result;
}

ncclResult_t finish(ncclComm_t comm, ncclResult_t result) {
  while (result == ncclInProgress) result = poll(comm);
  return result;
}

ncclComm_t join(const ncclUniqueId& id, int rank, int size) {
  ncclComm_t comm = begin_init(id, rank, size);
  CHECK(finish(comm) == ncclSuccess);
  return comm;
}

void in_threads(int size, const std::function<void(int)>& body) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) threads.emplace_back(body, rank);
  for (std::thread& thread : threads) thread.join();
}

ncclResult_t begin_sum(ncclComm_t comm, int& value) {
  return ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, nullptr);
}

ncclResult_t begin_send(ncclComm_t comm, const std::vector<int>& data, int peer) {
  return ncclSend(data.data(), data.size(), ncclInt32, peer, comm, nullptr);
}

ncclResult_t begin_recv(ncclComm_t comm, std::vector<int>& data, int peer) {
  return ncclRecv(data.data(), data.size(), ncclInt32, peer, comm, nullptr);
}

std::vector<int> pattern(size_t count, int seed) {
  std::vector<int> data(count);
  for (size_t i = 0; i < count; ++i) data[i] = static_cast<int>(i * 2654435761u + seed + 1);
  return data;
}

ncclResult_t in_group(const std::function<void()>& queue) {
  CHECK(ncclGroupStart() == ncclSuccess);
  queue();
  return ncclGroupEnd();
}

Diagnosis diagnose(ncclComm_t comm) {
  int size, kind, count;
  CHECK(ncclCommCount(comm, &size) == ncclSuccess);
  std::vector<int> ranks(size);
  CHECK(statelessCommDiagnose(comm, &kind, ranks.data(), &count) == ncclSuccess);
  ranks.resize(count);
  return {kind, ranks};
}

World::World(int size) : comms_(size) {
  const ncclUniqueId id = new_id();
  in_threads(size, [&](int rank) { comms_[rank] = join(id, rank, size); });
}

World::~World() {
  for (size_t rank = 0; rank < comms_.size(); ++rank) destroy(rank);
}

void World::abort(int rank) {
  CHECK(ncclCommAbort(std::exchange(comms_[rank], nullptr)) == ncclSuccess);
}

void World::destroy(int rank) {
  CHECK(ncclCommDestroy(std::exchange(comms_[rank], nullptr)) == ncclSuccess);
}

Child::Child(const std::function<void()>& body) : pid_(fork()) {
  CHECK(pid_ >= 0);
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  body();
  _exit(0);
}

void Child::kill() {
  if (pid_ == 0) return;
  ::kill(pid_, SIGKILL);
  succeeds();
}

bool Child::succeeds() {
  int status = -1;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return status == 0;
}

Resources Resources::now() {
  Resources found;
  DIR* directory = opendir("/proc/self/fd");
  while (readdir(directory)) ++found.descriptors;
  closedir(directory);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    size_t start, end;
    if (!contains(line, "memfd:stateless_pg")) continue;
    CHECK(std::sscanf(line.c_str(), "%zx-%zx", &start, &end) == 2);
    ++found.mappings;
    found.mapped_bytes += end - start;
  }
  return found;
}

}  // namespace test
