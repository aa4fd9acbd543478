// Looks at torch tensors through their Python attributes, so that nothing links to libtorch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "python/dlpack.h"
#include "python/reference.h"

namespace stateless {

// Memory that holds a tensor's values in order, in a type that the library has.
struct Plain {
  uintptr_t address;
  size_t count;
  int datatype;

  size_t item_bytes() const {
    constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return kSizes[datatype];
  }
  size_t bytes() const { return count * item_bytes(); }

  // Whether it is `shares` times `part`, and either apart from it or in NCCL's in-place form.
  bool goes_with(const Plain& part, size_t shares, size_t own) const {
    const bool apart = part.address + part.bytes() <= address || address + bytes() <= part.address;
    return datatype == part.datatype && count == shares * part.count &&
           (apart || part.address == address + own * part.bytes());
  }
};

class TensorReader {
 public:
  explicit TensorReader(const Fields& from)
      : tensor_type_(from.object("tensor_type")),
        parameter_type_(from.object("parameter_type")),
        natives_(from.object("natives")),
        gpu_(from.number("gpu")) {
    const Fields tensor(tensor_type_.get());
    dtype_ = tensor.object("dtype");
    is_here_ = tensor.object(gpu_ < 0 ? "is_cpu" : "is_cuda");
    is_nested_ = tensor.object("is_nested");
    const Reference sample = from.object("sample");
    get_device_ = Method(sample.get(), "get_device");
    is_contiguous_ = Method(sample.get(), "is_contiguous");
    is_neg_ = Method(sample.get(), "is_neg");
    data_ptr_ = Method(sample.get(), "data_ptr");
    numel_ = Method(sample.get(), "numel");
    storage_offset_ = Method(sample.get(), "storage_offset");
    untyped_storage_ = Method(sample.get(), "untyped_storage");
    if (const Reference capsule = from.object("dlpack")) view_ = dlpack::find_view(capsule.get());
  }

  // Empty for anything else. A Python error may then be set.
  std::optional<Plain> read(PyObject* tensor) const {
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    if (type != tensor_type_.get() && type != parameter_type_.get()) return {};
    const Reference dtype = get(dtype_, tensor);
    const int datatype = dtype ? datatype_of(dtype.get()) : -1;
    if (datatype < 0 || is_neg_(tensor).get() != Py_False) return {};
    const auto [address, count] = view_ ? span_by_dlpack(tensor) : span_by_attributes(tensor);
    if (count <= 0 || address <= 0) return {};
    const Plain plain{uintptr_t(address), size_t(count), datatype};
    return is_backed(tensor, plain) ? std::optional(plain) : std::nullopt;
  }

 private:
  int datatype_of(PyObject* dtype) const {
    if (dtype != last_dtype_) {
      PyObject* datatype = PyDict_GetItem(natives_.get(), dtype);
      if (!datatype) return -1;
      last_dtype_ = dtype;
      last_datatype_ = int(PyLong_AsLong(datatype));
    }
    return last_datatype_;
  }

  // A storage can be shrunk or freed beneath its tensors.
  bool is_backed(PyObject* tensor, const Plain& plain) const {
    const int64_t offset = number(storage_offset_, tensor);
    if (offset < 0) return false;
    const Reference storage = untyped_storage_(tensor);
    const auto end = int64_t((size_t(offset) + plain.count) * plain.item_bytes());
    return storage && end <= PyObject_Size(storage.get());
  }

  // Empty unless the tensor is contiguous and on the communicator's device.
  struct Span {
    int64_t address = 0;
    int64_t count = 0;
  };

  Span span_by_attributes(PyObject* tensor) const {
    if (get(is_here_, tensor).get() != Py_True || get(is_nested_, tensor).get() != Py_False ||
        is_contiguous_(tensor).get() != Py_True ||
        (gpu_ >= 0 && number(get_device_, tensor) != gpu_)) {
      return {};
    }
    const int64_t address = number(data_ptr_, tensor);
    return {address, address > 0 ? number(numel_, tensor) : 0};
  }

  // One C call in place of five through Python, where torch offers it.
  Span span_by_dlpack(PyObject* tensor) const {
    dlpack::Tensor view{};
    if (view_(tensor, &view) != 0 || (view.dimensions > 0 && !view.strides)) return {};
    const bool here = gpu_ < 0 ? view.device_type == dlpack::kCpu
                               : view.device_type == dlpack::kCuda && view.device_index == gpu_;
    int64_t count = 1;
    for (int at = view.dimensions - 1; at >= 0; count *= view.shape[at--]) {
      if (view.shape[at] != 1 && view.strides[at] != count) return {};
    }
    return {int64_t(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset), here ? count : 0};
  }

  static Reference get(const Reference& descriptor, PyObject* tensor) {
    void* getter = PyType_GetSlot(Py_TYPE(descriptor.get()), Py_tp_descr_get);
    return Reference(reinterpret_cast<descrgetfunc>(getter)(descriptor.get(), tensor, nullptr));
  }

  static int64_t number(const Method& method, PyObject* tensor) {
    const Reference value = method(tensor);
    return value ? PyLong_AsLongLong(value.get()) : -1;
  }

  Reference tensor_type_, parameter_type_, natives_;
  long gpu_;
  mutable PyObject* last_dtype_ = nullptr;  // borrowed from `natives_`
  mutable int last_datatype_ = -1;
  dlpack::View view_ = nullptr;
  Reference dtype_, is_here_, is_nested_;
  Method get_device_, is_contiguous_, is_neg_, data_ptr_, numel_, storage_offset_, untyped_storage_;
};

}  // namespace stateless
