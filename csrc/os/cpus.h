// How much processor a rank may use.
#pragma once

#include <bitset>

namespace stateless::os {

using CpuSet = std::bitset<1024>;

// The calling thread's affinity; every CPU if that is unknown.
CpuSet allowed_cpus();

// The tightest cgroup quota above this process, in CPUs; infinity if there is none.
double cpu_quota();

}  // namespace stateless::os
