#include "tests/harness.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <vector>

namespace test {
namespace {

constexpr unsigned kDeadlineSeconds = 240;  // allows for sanitizers and emulators

auto& all_tests() {
  static std::vector<std::tuple<const char*, const char*, void (*)()>> tests;
  return tests;
}

}  // namespace

bool add(const char* file, const char* name, void (*body)()) {
  all_tests().emplace_back(file, name, body);
  return true;
}

void fail(const char* file, int line, const std::string& what) {
  std::fprintf(stderr, "\n%s:%d: failed: %s\n%s\n", file, line, what.c_str(), context.c_str());
  std::_Exit(1);
}

}  // namespace test

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  const std::string wanted = argc > 1 ? argv[1] : "";
  bool found = false;
  for (const auto& [file, name, body] : test::all_tests()) {
    if (!test::contains(name, wanted) && !test::contains(std::strrchr(file, '/'), wanted)) continue;
    found = true;
    std::printf("%s ... ", name);
    alarm(test::kDeadlineSeconds);
    test::context.clear();
    const test::Stopwatch watch;
    body();
    std::printf("ok, %.2f s\n", watch.seconds());
  }
  CHECK(found);
}
