// A sanitizer that cannot see an access passes every test, so these check that it can.
//
// ThreadSanitizer does not model fences, so the protocol uses none. Shared memory has no red zones,
// so only a wrong result or a race reveals an overrun inside it. x86's streaming stores are not
// instrumented; they write only to the caller's output, where the tests keep guard bytes.
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <climits>

#include "kernels/reduce.h"
#include "kernels/stream.h"
#include "tests/harness.h"
#include "tests/ranks.h"

using namespace stateless;
using namespace test;

namespace {

constexpr size_t kWatchedBytes = 512;

bool is_reported(const std::function<void()>& fault) {
  return !Child([&] {
            dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
            fault();
          }).succeeds();
}

// `access` reads or writes kWatchedBytes at its argument.
void check_seen(const std::function<void(std::byte*)>& access) {
  std::vector<std::byte> memory(kWatchedBytes);
  access(memory.data());
  CHECK(is_reported([&] {
#if defined(__SANITIZE_THREAD__)
    std::atomic<bool> written{false};  // relaxed, so it sets the order without synchronising
    in_threads(2, [&](int rank) {
      if (rank == 0) {
        memory[kWatchedBytes / 2] = std::byte{1};
        return written.store(true, std::memory_order_relaxed);
      }
      while (!written.load(std::memory_order_relaxed)) sched_yield();
      access(memory.data());
    });
#else
    access(memory.data() + 1);
#endif
  }));
}

}  // namespace

// Races are found by address, and a mapping for each rank would give each its own.
TEST(ranks_that_are_threads_share_one_mapping) {
  const World world(3);
  CHECK(Resources::now().mappings == 1);
}

TEST(the_sanitizer_sees_what_the_kernels_read_and_write) {
  std::byte in[kWatchedBytes] = {}, out[kWatchedBytes], spare[kWatchedBytes];
  for (const kernels::Level& level : kernels::supported_levels()) {
    for (const Dtype dtype : {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBfloat16}) {
      context = std::string(level.name) + " dtype " + std::to_string(int(dtype));
      const auto sum = [&](std::byte* to, const std::byte* from) {
        const std::byte* sources[] = {in, from};
        kernels::reduce(level.find(dtype, ReduceOp::kSum), to, sources, 2, kWatchedBytes);
      };
      check_seen([&](std::byte* watched) { sum(out, watched); });
      check_seen([&](std::byte* watched) { sum(watched, in); });
    }
  }
  context = "copies";
  check_seen([&](std::byte* watched) { kernels::stream_copy(out, watched, kWatchedBytes); });
  const kernels::Relay relay = kernels::configured_level().relay(/*streams=*/false);
  check_seen([&](std::byte* watched) { relay(out, watched, spare, in, kWatchedBytes); });
  check_seen([&](std::byte* watched) { relay(out, in, watched, in, kWatchedBytes); });
}

#if defined(__SANITIZE_ADDRESS__)
TEST(undefined_behaviour_is_fatal) {
  volatile int largest = INT_MAX;
  CHECK(!is_reported([&] { largest = largest - 1; }));
  CHECK(is_reported([&] { largest = largest + 1; }));
}
#endif
