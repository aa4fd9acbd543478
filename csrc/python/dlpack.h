// As much of version 1 of DLPack's C exchange interface as it takes to look at a tensor.
#pragma once

#include <Python.h>

#include <cstdint>

namespace stateless::dlpack {

constexpr int32_t kCpu = 1;
constexpr int32_t kCuda = 2;

struct Tensor {
  void* data;
  int32_t device_type;
  int32_t device_index;
  int32_t dimensions;
  uint32_t dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// Fills in a view that owns nothing. On failure it is not 0, and a Python error is set.
using View = int (*)(void* object, Tensor* out);

struct Exchange {
  uint32_t major;
  uint32_t minor;
  void* older;
  void* unused[3];
  View view;
};

inline View find_view(PyObject* capsule) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule, kName)) return nullptr;
  const auto* exchange = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule, kName));
  return exchange->major == 1 ? exchange->view : nullptr;
}

}  // namespace stateless::dlpack
