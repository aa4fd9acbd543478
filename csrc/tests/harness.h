// A small test runner. The program runs every test, or those whose name or file contains its
// argument. The first failed check, or a test that outlasts its deadline, ends the program.
#pragma once

#include <chrono>
#include <string>

namespace test {

#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif
// A sanitizer needs only to see a faulty access, where a plain build needs it to spoil a result.
constexpr int rounds(int usual) { return kSanitized ? usual / 10 : usual; }

bool add(const char* file, const char* name, void (*body)());
[[noreturn]] void fail(const char* file, int line, const std::string& what);

// Shown if a check on this thread fails.
inline thread_local std::string context;

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

inline bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace test

#define TEST(name)                                                   \
  static void name();                                                \
  static const bool name##_added = test::add(__FILE__, #name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : test::fail(__FILE__, __LINE__, #__VA_ARGS__))
