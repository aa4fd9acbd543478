// board/board.h for Python. stateless_pg/_group/client/board.py is its only user.
#include "board/board.h"

#include <Python.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <cstring>
#include <string>
#include <system_error>

#include "python/reference.h"

namespace stateless {
namespace {

struct BoardObject {
  PyObject head;
  // Only its maker keeps this, until the others have opened it.
  os::Descriptor file;
  std::optional<Board> board;
  os::Origin origin;
};

BoardObject& object_of(PyObject* self) { return *reinterpret_cast<BoardObject*>(self); }

// The file at `path`, if it is the one that was offered. In another pid namespace it need not be.
os::Descriptor open_offered(const char* path, unsigned long long inode, size_t bytes) {
  const auto is_it = [&](const struct stat& found) {
    return S_ISREG(found.st_mode) && !found.st_nlink && found.st_ino == inode &&
           size_t(found.st_size) == bytes;
  };
  struct stat found;
  if (::stat(path, &found) == 0 && is_it(found)) {
    auto file = os::Descriptor::adopt([&] { return ::open(path, O_RDWR | O_CLOEXEC); });
    if (file && ::fstat(file.get(), &found) == 0 && is_it(found)) return file;
  }
  throw std::system_error(ENOENT, std::generic_category(), "the board is out of reach");
}

// Board(key, rank, size) makes the memory, and Board(key, rank, size, path, inode) attaches to it.
PyObject* create_board(PyTypeObject* type, PyObject* arguments, PyObject*) {
  os::Token key;
  const char *key_data, *path = nullptr;
  Py_ssize_t key_size;
  int rank, size;
  unsigned long long inode = 0;
  if (!PyArg_ParseTuple(arguments, "y#ii|sK", &key_data, &key_size, &rank, &size, &path, &inode)) {
    return nullptr;
  }
  if (size_t(key_size) != key.size() || rank < 0 || rank >= size || size > Board::kMostRanks) {
    return PyErr_Format(PyExc_ValueError, "a board's key, rank or size is out of range");
  }
  std::memcpy(key.data(), key_data, key.size());
  Reference self(PyType_GenericAlloc(type, 0));
  if (!self) return nullptr;
  BoardObject& made = object_of(self.get());
  new (&made.file) os::Descriptor;
  new (&made.board) std::optional<Board>;
  new (&made.origin) os::Origin;
  try {
    const size_t bytes = Board::bytes_for(size);
    os::Descriptor file = path ? open_offered(path, inode, bytes) : os::create_shared_file(bytes);
    made.board.emplace(file, key, rank, size);
    if (!path) made.file = std::move(file);
  } catch (const std::exception& error) {
    return PyErr_Format(PyExc_OSError, "%s", error.what());
  }
  return self.release();
}

void destroy_board(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  object_of(self).board.~optional();
  object_of(self).file.~Descriptor();
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* fileno(PyObject* self, PyObject*) { return PyLong_FromLong(object_of(self).file.get()); }

PyObject* has_everyone(PyObject* self, PyObject*) {
  BoardObject& object = object_of(self);
  object.file = {};
  return PyBool_FromLong(!object.origin.inherited() && object.board->has_everyone());
}

PyObject* collect(const Board& board, long first, long end) {
  Reference found(PyDict_New());
  for (long rank = first; found && rank < end; ++rank) {
    if (rank == board.rank()) continue;
    const std::string_view payload = board.payload_of(rank);
    const Reference key(PyLong_FromLong(rank));
    const Reference value(PyBytes_FromStringAndSize(payload.data(), payload.size()));
    if (!key || !value || PyDict_SetItem(found.get(), key.get(), value.get())) return nullptr;
  }
  return found.release();
}

// meet(call, payload or None, seconds, first, end): the payloads of the other ranks from `first`
// up to `end`, by rank, or None if the round was diverted.
PyObject* meet(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 5) return PyErr_Format(PyExc_TypeError, "meet takes five arguments");
  if (object_of(self).origin.inherited()) Py_RETURN_NONE;
  Board& board = *object_of(self).board;
  Py_ssize_t call_size, size;
  char* data;
  const char* call = PyUnicode_AsUTF8AndSize(arguments[0], &call_size);
  std::optional<std::string_view> payload;
  if (call && arguments[1] != Py_None && !PyBytes_AsStringAndSize(arguments[1], &data, &size)) {
    payload.emplace(data, size);
  }
  const std::chrono::duration<double> seconds(PyFloat_AsDouble(arguments[2]));
  const long first = PyLong_AsLong(arguments[3]), end = PyLong_AsLong(arguments[4]);
  if (PyErr_Occurred()) return nullptr;
  if (first < 0 || end > board.size()) return PyErr_Format(PyExc_ValueError, "no such ranks");
  const Board::Outcome outcome = board.arrive({call, size_t(call_size)}, payload);
  bool complete = outcome == Board::Outcome::kComplete;
  if (outcome == Board::Outcome::kPending) {
    PyThreadState* thread = PyEval_SaveThread();
    complete = board.wait(std::chrono::duration_cast<os::Duration>(seconds));
    PyEval_RestoreThread(thread);
  }
  if (!complete) Py_RETURN_NONE;
  return collect(board, first, end);
}

PyMethodDef board_methods[] = {
    {"fileno", fileno, METH_NOARGS, nullptr},
    {"has_everyone", has_everyone, METH_NOARGS, nullptr},
    {"meet", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(meet)), METH_FASTCALL,
     nullptr},
    {}};
PyType_Slot board_slots[] = {{Py_tp_new, reinterpret_cast<void*>(create_board)},
                             {Py_tp_dealloc, reinterpret_cast<void*>(destroy_board)},
                             {Py_tp_methods, board_methods},
                             {}};
PyType_Spec board_spec = {"stateless_pg._group.client._board.Board", sizeof(BoardObject), 0,
                          Py_TPFLAGS_DEFAULT, board_slots};
PyModuleDef board_module = {
    PyModuleDef_HEAD_INIT, "_board", nullptr, 0, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace stateless

PyMODINIT_FUNC PyInit__board() {
  using stateless::Reference;
  Reference module(PyModule_Create(&stateless::board_module));
  const Reference type(module ? PyType_FromSpec(&stateless::board_spec) : nullptr);
  const bool added = type && PyModule_AddObjectRef(module.get(), "Board", type.get()) == 0;
  return added ? module.release() : nullptr;
}
