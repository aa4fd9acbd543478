// Tells the encoder that msgpack can take an object as it is. In Python, finding that out costs
// several times as much as packing it.
#include <Python.h>

namespace {

// These leave the encoder's own limits far out of reach. A text or bytes of kLongest goes apart.
constexpr int kDeepest = 16;
constexpr Py_ssize_t kLongest = 4096, kMostBytes = 1 << 16, kItemBytes = 9;

// `room` is what is left of kMostBytes. No Python code runs, so nothing changes meanwhile.
bool is_plain(PyObject* object, int depth, Py_ssize_t& room) {
  const PyTypeObject* type = Py_TYPE(object);
  if ((room -= kItemBytes) < 0) return false;
  if (object == Py_None || type == &PyBool_Type || type == &PyFloat_Type) return true;
  if (type == &PyLong_Type) {
    int overflow;
    PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow;
  }
  if (type == &PyUnicode_Type || type == &PyBytes_Type) {
    const Py_ssize_t length = PyObject_Length(object);
    return length < kLongest && (room -= length) >= 0;
  }
  if (depth == kDeepest) return false;
  if (type == &PyList_Type) {
    for (Py_ssize_t index = 0, size = PyList_Size(object); index < size; ++index) {
      if (!is_plain(PyList_GetItem(object, index), depth + 1, room)) return false;
    }
    return true;
  }
  if (type != &PyDict_Type) return false;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
    // A key that is bytes makes the dict a node.
    if (PyBytes_CheckExact(key) || !is_plain(key, kDeepest, room)) return false;
    if (!is_plain(value, depth + 1, room)) return false;
  }
  return true;
}

PyObject* is_small_and_plain(PyObject*, PyObject* object) {
  Py_ssize_t room = kMostBytes;
  return PyBool_FromLong(is_plain(object, 0, room));
}

PyMethodDef plain_functions[] = {{"is_small_and_plain", is_small_and_plain, METH_O, nullptr}, {}};
PyModuleDef plain_module = {PyModuleDef_HEAD_INIT,
                            "_plain",
                            nullptr,
                            0,
                            plain_functions,
                            nullptr,
                            nullptr,
                            nullptr,
                            nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__plain() { return PyModule_Create(&plain_module); }
