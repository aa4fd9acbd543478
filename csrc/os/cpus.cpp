#include "os/cpus.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>

#include "os/descriptor.h"

namespace stateless::os {
namespace {

// Empty if the file cannot be read.
std::string read_small_file(const std::string& path) {
  auto file = Descriptor::adopt([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  char text[4096];
  const ssize_t length = file ? ::read(file.get(), text, sizeof text) : 0;
  return std::string(text, length > 0 ? length : 0);
}

double quota_in(const std::string& directory, bool v2) {
  const std::string text = v2 ? read_small_file(directory + "/cpu.max")
                              : read_small_file(directory + "/cpu.cfs_quota_us") +
                                    read_small_file(directory + "/cpu.cfs_period_us");
  long quota = 0, period = 0;  // no limit reads "max" or -1
  if (std::sscanf(text.c_str(), "%ld %ld", &quota, &period) != 2 || quota <= 0) return INFINITY;
  return static_cast<double>(quota) / static_cast<double>(period);
}

}  // namespace

CpuSet allowed_cpus() {
  cpu_set_t mask;
  CpuSet cpus;
  if (::sched_getaffinity(0, sizeof mask, &mask) != 0) return cpus.set();
  for (size_t cpu = 0; cpu < cpus.size(); ++cpu) cpus[cpu] = CPU_ISSET(cpu, &mask);
  return cpus;
}

double cpu_quota() {
  const std::string groups = "\n" + read_small_file("/proc/self/cgroup");
  double tightest = INFINITY;
  for (const std::string marker : {"\n0::", ":cpu:", ":cpu,cpuacct:"}) {
    size_t start = groups.find(marker);
    if (start == std::string::npos) continue;
    start += marker.size();
    const bool v2 = marker[0] == '\n';
    const std::string root = v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    // An ancestor's limit binds too, and a container sees its own group at the root.
    std::string path = groups.substr(start, groups.find('\n', start) - start);
    for (;; path.resize(path.rfind('/'))) {
      tightest = std::min(tightest, quota_in(root + path, v2));
      if (path.find('/') == std::string::npos) break;
    }
  }
  return tightest;
}

}  // namespace stateless::os
