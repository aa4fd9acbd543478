// One NCCL call, made through a function pointer that ctypes found.
#pragma once

#include <cstddef>

#include "python/reference.h"

namespace stateless {

// In the order of FUNCTIONS in _comm/backends/library.py.
enum Kind { kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kSend, kRecv, kKinds };

struct Call {
  Kind kind;
  void* source;
  void* target;
  size_t count;
  int datatype;
  int op;
  int peer;

  // As `Facts` in _comm/plan/steps.py.
  bool has_facts_of(const Call& other) const {
    return kind == other.kind && count == other.count && datatype == other.datatype &&
           op == other.op && peer == other.peer;
  }
  // As `lane_of` in _comm/plan/steps.py.
  long lane() const { return kind < kSend ? -1 : 2L * peer + (kind == kRecv); }
};

constexpr long kNoLane = -2;
constexpr int kAverage = 4;
constexpr int kFirstFloat = 6;

template <class... Arguments>
int call_c(void* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

inline int dispatch(void* function, const Call& c, void* comm, void* stream) {
  switch (c.kind) {
    case kAllReduce:
    case kReduceScatter:
      return call_c(function, c.source, c.target, c.count, c.datatype, c.op, comm, stream);
    case kReduce:
      return call_c(function, c.source, c.target, c.count, c.datatype, c.op, c.peer, comm, stream);
    case kBroadcast:
      return call_c(function, c.source, c.target, c.count, c.datatype, c.peer, comm, stream);
    case kAllGather:
      return call_c(function, c.source, c.target, c.count, c.datatype, comm, stream);
    default:
      return call_c(function, c.source, c.count, c.datatype, c.peer, comm, stream);
  }
}

inline int invoke(void* function, const Call& call, void* comm, void* stream) {
  PyThreadState* state = PyEval_SaveThread();
  const int result = dispatch(function, call, comm, stream);
  PyEval_RestoreThread(state);
  return result;
}

}  // namespace stateless
