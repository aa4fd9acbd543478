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

 private:
  PyObject* owner_;
};

}  // namespace stateless
