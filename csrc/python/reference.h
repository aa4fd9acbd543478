// An owned reference to a Python object.
#pragma once

#include <Python.h>

#include <utility>

namespace stateless {

class Reference {
 public:
  Reference() = default;
  // Takes over a new reference, or the null of a call that failed.
  explicit Reference(PyObject* owned) : object_(owned) {}
  Reference(Reference&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Reference& operator=(Reference&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Reference() { Py_XDECREF(object_); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  PyObject* object_ = nullptr;
};

template <class... Objects>
Reference call(const Reference& function, Objects... arguments) {
  return Reference(PyObject_CallFunctionObjArgs(function.get(), arguments..., nullptr));
}

// A method that takes no arguments. One that is written in C is called with no Python in between.
class Method {
 public:
  Method() = default;
  // `sample` is any instance of the class that has it.
  Method(PyObject* sample, const char* name) {
    if (!sample || PyErr_Occurred()) return;
    const Reference bound(PyObject_GetAttrString(sample, name));
    if (!bound) return;
    unbound_ =
        Reference(PyObject_GetAttrString(reinterpret_cast<PyObject*>(Py_TYPE(sample)), name));
    if (PyCFunction_Check(bound.get()) && PyCFunction_GetFlags(bound.get()) == METH_NOARGS) {
      direct_ = PyCFunction_GetFunction(bound.get());
    }
  }

  Reference operator()(PyObject* self) const {
    return direct_ ? Reference(direct_(self, nullptr)) : call(unbound_, self);
  }

 private:
  Reference unbound_;
  PyCFunction direct_ = nullptr;
};

// A tuple. It is null if any part is, as after a call that failed.
template <class... Objects>
Reference pack(Objects... parts) {
  return Reference((parts && ...) ? PyTuple_Pack(sizeof...(parts), parts...) : nullptr);
}

// An attribute's name, made once.
class Attribute {
 public:
  explicit Attribute(const char* name)
      : name_(PyErr_Occurred() ? nullptr : PyUnicode_InternFromString(name)) {}

  Reference of(PyObject* owner) const { return Reference(PyObject_GetAttr(owner, name_.get())); }
  bool set(PyObject* owner, PyObject* value) const {
    return PyObject_SetAttr(owner, name_.get(), value) == 0;
  }
  // These two are for counts, and give -1 on failure. The second returns the new value.
  long long number(PyObject* owner) const {
    const Reference value = of(owner);
    return value ? PyLong_AsLongLong(value.get()) : -1;
  }
  long long increment(PyObject* owner) const {
    const long long before = number(owner);
    const Reference after(before < 0 ? nullptr : PyLong_FromLongLong(before + 1));
    return after && set(owner, after.get()) ? before + 1 : -1;
  }

 private:
  Reference name_;
};

// Sets the current exception aside, if there is one, so that Python can be called meanwhile.
class PendingError {
 public:
  PendingError() { PyErr_Fetch(&type_, &value_, &trace_); }
  PendingError(const PendingError&) = delete;
  PendingError& operator=(const PendingError&) = delete;
  ~PendingError() { PyErr_Restore(type_, value_, trace_); }

 private:
  PyObject *type_, *value_, *trace_;
};

// Reads attributes one after another, and stops calling Python at the first failure.
class Fields {
 public:
  explicit Fields(PyObject* owner) : owner_(owner) {}

  Reference object(const char* name) const {
    return Reference(PyErr_Occurred() ? nullptr : PyObject_GetAttrString(owner_, name));
  }
  long number(const char* name) const {
    const Reference value = object(name);
    return value ? PyLong_AsLong(value.get()) : 0;
  }
  void* address(const char* name) const {
    const Reference value = object(name);
    return value ? PyLong_AsVoidPtr(value.get()) : nullptr;
  }

 private:
  PyObject* owner_;
};

}  // namespace stateless
