// The fast path from Python to a library with NCCL's ABI. _comm/fast_path.py says how it is used.
#include <poll.h>
#include <time.h>

#include <array>
#include <new>

#include "python/calls.h"
#include "python/ledger.h"
#include "python/reference.h"
#include "python/tensors.h"

namespace stateless {
namespace {

void* pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }

class Route {
 public:
  explicit Route(const Fields& from)
      : tensors_(from),
        ops_(from.object("ops")),
        rank_(from.number("rank")),
        size_(from.number("world_size")),
        cell_(from.object("cell")),
        comm_(static_cast<void**>(from.address("cell_address"))),
        blockers_(from.object("blockers")),
        batches_(from.object("batches")),
        jobs_(from.object("jobs")),
        claims_(from.object("claims")),
        untold_(from.object("untold")),
        counters_(from.object("counters")),
        thread_(static_cast<unsigned long*>(from.address("thread_address"))),
        calls_(static_cast<long*>(from.address("calls_address"))),
        lane_(static_cast<long*>(from.address("lane_address"))),
        lifeline_(int(from.number("lifeline"))),
        acquire_(from.object("acquire")),
        lock_(from.object("lock")),
        release_(lock_.get(), "release"),
        finish_(from.object("finish")),
        failed_(from.object("failed")),
        interrupted_(from.object("interrupted")),
        at_once_(PyTuple_Pack(1, Py_False)) {
    const Reference ledger = from.object("ledger");
    if (ledger && ledger.get() != Py_None) ledger_.emplace(Fields(ledger.get()));
    const Reference addresses = from.object("functions");
    for (int kind = 0; kind < kKinds && !PyErr_Occurred(); ++kind) {
      PyObject* address = PyTuple_GetItem(addresses.get(), kind);
      functions_[kind] = address ? PyLong_AsVoidPtr(address) : nullptr;
    }
    if (PyErr_Occurred()) return;
    for (Py_ssize_t at = 0; at < PyTuple_Size(blockers_.get()); ++at) {
      if (size_t(at) < blocker_parts_.size())
        blocker_parts_[at] = PyTuple_GetItem(blockers_.get(), at);
      else
        PyErr_SetString(PyExc_ValueError, "too many blockers");
    }
    sum_ = PyTuple_GetItem(ops_.get(), 0);
  }

  // True if the call was made, False if it must go by the planner, null if it failed.
  PyObject* attempt(Kind kind, PyObject* source, PyObject* target, PyObject* op, PyObject* peer,
                    PyObject* stream) {
    std::optional<Call> call = accept(kind, source, target, op, peer);
    std::optional<OnGpu> on_gpu;
    if (call && ledger_) on_gpu = place(*call, source, target, stream);
    if (ledger_ ? !on_gpu : stream != Py_None) call.reset();
    if (PyErr_Occurred()) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) return hand_over(interrupted_, kind);
      PyErr_Clear();  // the planner will meet it too, and word it
      Py_RETURN_FALSE;
    }
    if (!call ||
        Reference(PyObject_Call(acquire_.get(), at_once_.get(), nullptr)).get() != Py_True) {
      return PyErr_Occurred() ? nullptr : Py_NewRef(Py_False);
    }
    const bool clear = unblocked(*call);
    const bool succeeded = clear ? make_in_lane(*call, on_gpu) : !PyErr_Occurred();
    if (!succeeded) return fail(kind);
    if (!release_(lock_.get())) return nullptr;
    // Otherwise a Ctrl-C during a short call would surface in the caller, and no peer be told.
    return PyErr_CheckSignals() ? hand_over(interrupted_, kind) : PyBool_FromLong(clear);
  }

 private:
  struct OnGpu {
    Reference stream;  // its handle
    Ledger::Entry entry;
  };

  std::optional<OnGpu> place(const Call& call, PyObject* source, PyObject* target,
                             PyObject* stream) {
    const Streams& streams = ledger_->streams();
    Reference handle = streams.handle_of(stream);
    std::optional<Ledger::Entry> entry;
    if (handle) entry = ledger_->look_up(call, handle.get());
    if (!entry) return {};
    // The allocator acts on this only when a tensor is freed, so it can come before the launch.
    const bool single = is_single(call.kind, source, target, call.peer);
    if (stream != Py_None &&
        !(streams.keep(source, stream) && (single || streams.keep(target, stream)))) {
      return {};
    }
    return OnGpu{std::move(handle), std::move(*entry)};
  }

  // Whether this rank has one tensor in the call.
  bool is_single(Kind kind, PyObject* source, PyObject* target, long peer) const {
    return target == source || (kind == kReduce && peer != rank_);
  }

  std::optional<Call> accept(Kind kind, PyObject* source, PyObject* target, PyObject* op,
                             PyObject* peer) const {
    const long reduction = op == Py_None || op == sum_ ? 0 : reduction_of(op);
    const long other = peer == Py_None ? 0 : PyLong_CheckExact(peer) ? PyLong_AsLong(peer) : -1;
    const bool reduces = kind == kAllReduce || kind == kReduce || kind == kReduceScatter;
    const bool rooted = kind == kReduce || kind == kBroadcast || kind == kSend || kind == kRecv;
    if (reduction < 0 || other < 0 || other >= size_ || reduces == (op == Py_None) ||
        rooted == (peer == Py_None) || (kind >= kSend && other == rank_)) {
      return {};
    }
    const std::optional<Plain> in = tensors_.read(source);
    if (!in || (reduction == kAverage && in->datatype < kFirstFloat)) return {};
    const bool single = is_single(kind, source, target, other);
    const std::optional<Plain> out = single ? in : tensors_.read(target);
    if (!out) return {};
    const bool shared = kind == kAllGather || kind == kReduceScatter;
    const Plain& part = kind == kReduceScatter ? *out : *in;
    const Plain& whole = kind == kReduceScatter ? *in : *out;
    if (!whole.goes_with(part, shared ? size_ : 1, shared ? rank_ : 0)) return {};
    return Call{kind,       pointer(in->address), pointer(out->address),
                part.count, in->datatype,         int(reduction),
                int(other)};
  }

  // By identity first, as hashing one of torch's ops costs more than the rest of a call.
  long reduction_of(PyObject* op) const {
    for (Py_ssize_t index = 0, count = PyTuple_Size(ops_.get()); index < count; ++index) {
      PyObject* known = PyTuple_GetItem(ops_.get(), index);
      const bool are_names = PyUnicode_CheckExact(op) && PyUnicode_CheckExact(known);
      if (op == known || (are_names && PyUnicode_Compare(op, known) == 0)) return index % kOps;
    }
    return -1;
  }

  bool unblocked(const Call& call) {
    if (PyDict_Size(batches_.get()) || PyDict_Size(jobs_.get()) || PyDict_Size(claims_.get()))
      return false;
    if (PySet_Size(untold_.get())) {
      const Reference lane(PyLong_FromLong(call.lane()));
      if (!lane || PySet_Contains(untold_.get(), lane.get())) return false;
    }
    for (size_t at = 0; at < blocker_parts_.size() && blocker_parts_[at]; at += 2) {
      PyObject* value = PyDict_GetItemWithError(blocker_parts_[at], blocker_parts_[at + 1]);
      if (value != Py_None && value != Py_False && (!value || PyObject_IsTrue(value))) return false;
    }
    return !has_news();
  }

  // It looks once in each tick of the coarse clock, which is a few milliseconds.
  bool has_news() {
    if (lifeline_ < 0) return false;
    timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    if (now.tv_nsec == looked_.tv_nsec && now.tv_sec == looked_.tv_sec) return false;
    pollfd line{lifeline_, POLLIN, 0};
    if (poll(&line, 1, 0) != 0) return true;
    looked_ = now;
    return false;
  }

  // A thread that finds its lane taken clears the cell. The GIL orders all access to it.
  bool make_in_lane(const Call& call, const std::optional<OnGpu>& on_gpu) const {
    ++*calls_;
    *thread_ = PyThread_get_thread_ident();
    *lane_ = call.lane();
    const bool made = make(call, on_gpu);
    const bool alone = std::exchange(*lane_, kNoLane) != kNoLane;
    return made && (alone || finish(call, 0));
  }

  bool finish(const Call& call, int result) const {
    return bool(Reference(PyObject_CallFunction(finish_.get(), "ii", int(call.kind), result)));
  }

  bool make(const Call& call, const std::optional<OnGpu>& on_gpu) const {
    const auto launch = [&](void* stream) {
      return invoke(functions_[call.kind], call, *comm_, stream);
    };
    if (on_gpu) return ledger_->enqueue(call, on_gpu->entry, on_gpu->stream.get(), launch);
    const int result = launch(nullptr);
    return result == 0 || finish(call, result);
  }

  // Catching it here leaves no gap: a Ctrl-C surfaces on a callback's first line, before any `try`.
  PyObject* fail(Kind kind) const {
    hand_over(failed_, kind);
    const PendingError held;
    release_(lock_.get());
    return nullptr;
  }

  // Gives the current exception to a callback, which raises the one for the caller.
  static PyObject* hand_over(const Reference& callback, Kind kind) {
    PyObject *type, *value, *trace;
    PyErr_Fetch(&type, &value, &trace);
    PyErr_NormalizeException(&type, &value, &trace);
    const Reference owned[] = {Reference(type), Reference(value), Reference(trace)};
    if (trace) PyException_SetTraceback(value, trace);
    Reference(PyObject_CallFunction(callback.get(), "iO", int(kind), value));
    return nullptr;
  }

  static constexpr long kOps = 5;

  TensorReader tensors_;
  Reference ops_;
  long rank_, size_;
  Reference cell_;
  void** comm_;  // in `cell_`, which is cleared before the communicator is freed
  Reference blockers_, batches_, jobs_, claims_, untold_, counters_;
  // These three point into `counters_`.
  unsigned long* thread_;
  long *calls_, *lane_;
  int lifeline_;
  timespec looked_{};
  Reference acquire_, lock_;
  Method release_;
  std::optional<Ledger> ledger_;  // on a GPU
  Reference finish_, failed_, interrupted_, at_once_;
  std::array<void*, kKinds> functions_{};
  // Borrowed from `blockers_` and `ops_`. Each blocker is an object's dict and a key.
  std::array<PyObject*, 12> blocker_parts_{};
  PyObject* sum_ = nullptr;
};

struct Object {
  PyObject head;
  Route route;
};

Route& route_of(PyObject* self) { return reinterpret_cast<Object*>(self)->route; }

PyObject* create(PyTypeObject* type, PyObject* arguments, PyObject*) {
  PyObject* terms;
  if (!PyArg_ParseTuple(arguments, "O", &terms)) return nullptr;
  Reference self(PyType_GenericAlloc(type, 0));
  if (self) new (&route_of(self.get())) Route(Fields(terms));
  return PyErr_Occurred() ? nullptr : self.release();
}

void destroy(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  route_of(self).~Route();
  PyObject_Free(self);
  Py_DECREF(type);
}

PyObject* attempt(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  const long kind = count == 6 ? PyLong_AsLong(arguments[0]) : -1;
  if (kind < 0 || kind >= kKinds) {
    return PyErr_Format(PyExc_TypeError, "expected (kind, source, target, op, peer, stream)");
  }
  return route_of(self).attempt(Kind(kind), arguments[1], arguments[2], arguments[3], arguments[4],
                                arguments[5]);
}

template <class Function>
PyMethodDef fast_method(const char* name, Function* function) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, nullptr};
}

PyMethodDef methods[] = {fast_method("attempt", attempt), {}};
PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(create)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_methods, methods},
                       {}};
PyType_Spec spec = {"stateless_pg._comm._trampoline.Route", sizeof(Object), 0, Py_TPFLAGS_DEFAULT,
                    slots};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_trampoline", nullptr, 0, nullptr, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace stateless

PyMODINIT_FUNC PyInit__trampoline() {
  using stateless::Reference;
  Reference module(PyModule_Create(&stateless::definition));
  const Reference type(module ? PyType_FromSpec(&stateless::spec) : nullptr);
  const bool added = type && PyModule_AddObjectRef(module.get(), "Route", type.get()) == 0;
  return added ? module.release() : nullptr;
}
