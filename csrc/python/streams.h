// Finds the CUDA stream for a call. `Shortcuts` in _comm/cuda.py describes the fields.
#pragma once

#include <cstdint>

#include "python/calls.h"
#include "python/reference.h"

namespace stateless {

class Streams {
 public:
  explicit Streams(const Fields& from)
      : index_(from.object("device_index")),
        current_device_(from.object("current_device")),
        current_stream_(from.object("current_stream")),
        stream_type_(from.object("stream_type")),
        keep_(from.object("keep")),
        is_capturing_(from.address("is_capturing")),
        write_(from.address("write_value")) {}

  // The handle of `given`, or of the current stream for None. It is null, perhaps with an error
  // set, unless the device is the current one and the stream is its own and is not being captured.
  Reference handle_of(PyObject* given) const {
    if (!is_ours(call(current_device_))) return {};
    Reference handle;
    if (given == Py_None) {
      handle = call(current_stream_, index_.get());
    } else if (reinterpret_cast<PyObject*>(Py_TYPE(given)) == stream_type_.get() &&
               is_ours(device_index_.of(given))) {
      handle = cuda_stream_.of(given);
    }
    void* stream = handle ? PyLong_AsVoidPtr(handle.get()) : nullptr;
    int status = 0;
    if (!handle || PyErr_Occurred() || call_c(is_capturing_, stream, &status) || status) return {};
    return handle;
  }

  // Tells torch's allocator that a stream other than the current one uses the tensor.
  bool keep(PyObject* tensor, PyObject* stream) const { return bool(call(keep_, tensor, stream)); }

  // Returns CUDA's result. Like a launch, it blocks while the device's queue is full.
  int write(void* stream, void* word, uint32_t value) const {
    PyThreadState* state = PyEval_SaveThread();
    const int result = call_c(write_, stream, word, value, 0u);
    PyEval_RestoreThread(state);
    return result;
  }

 private:
  bool is_ours(const Reference& index) const {
    return index && PyObject_RichCompareBool(index.get(), index_.get(), Py_EQ) == 1;
  }

  Reference index_, current_device_, current_stream_, stream_type_, keep_;
  void *is_capturing_, *write_;
  Attribute device_index_{"device_index"}, cuda_stream_{"cuda_stream"};
};

}  // namespace stateless
