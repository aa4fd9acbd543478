// Enqueues a call on a GPU, and notes it where the watchdog looks.
//
// It does what `carry_out` in _comm/backends/nccl/backend.py does for one step, to the same objects
// and in the same order, so the two must change together. It takes only a call of a kind, from a
// thread and on a stream that have all been through there before.
#pragma once

#include <time.h>

#include <optional>

#include "python/calls.h"
#include "python/reference.h"
#include "python/streams.h"

namespace stateless {

class Ledger {
 public:
  // What was looked up for one call.
  struct Entry {
    Reference facts, peers, caller, queue;
  };

  explicit Ledger(const Fields& from)
      : streams_(Fields(from.object("shortcuts").get())),
        names_(from.object("names")),
        backend_(from.object("backend")),
        known_(from.object("known")),
        tried_(from.object("tried")),
        needs_(from.object("needs")),
        counts_(from.object("counts")),
        log_(from.object("log")),
        add_to_log_(from.object("add_to_log")),
        in_flight_(from.object("in_flight")),
        queues_(from.object("queues")),
        see_through_(from.object("see_through")),
        conclude_(from.object("conclude")) {}

  const Streams& streams() const { return streams_; }

  // Changes nothing. If it is empty, an error may be set.
  std::optional<Entry> look_up(const Call& call, PyObject* handle) {
    Entry entry;
    entry.queue = Reference(Py_XNewRef(PyDict_GetItemWithError(queues_.get(), handle)));
    if (!entry.queue) return {};
    entry.caller = caller_.of(known_.get());
    if (!entry.caller || entry.caller.get() == Py_None || !recall(call)) return {};
    entry.facts = Reference(Py_NewRef(last_facts_.get()));
    const int peer = call.kind < kSend ? -1 : call.peer;
    entry.peers = Reference(Py_XNewRef(PyTuple_GetItem(needs_.get(), peer + 1)));
    return entry.peers ? std::optional(std::move(entry)) : std::nullopt;
  }

  // `launch` takes the stream, and returns NCCL's result. False if an error is set.
  template <class Launch>
  bool enqueue(const Call& call, const Entry& entry, PyObject* handle, Launch launch) const {
    PyObject* name = PyTuple_GetItem(entry.facts.get(), 0);
    if (!note(call, entry, name)) return false;
    void* stream = PyLong_AsVoidPtr(handle);
    const int result = launch(stream);
    bool made = true;
    if (result != 0) {
      made = bool(Reference(
          PyObject_CallFunction(see_through_.get(), "OOi", name, entry.peers.get(), result)));
    }
    // A call that the watchdog has cut short is not followed.
    const Py_ssize_t backlog = !made ? -1 : has_failed() ? 0 : follow(entry, name, stream);
    {
      const PendingError held;
      current_.set(in_flight_.get(), Py_None);
    }
    if (backlog < 0) return false;
    if (!has_failed() && backlog <= most_ahead_.number(backend_.get())) return true;
    return !PyErr_Occurred() &&
           Reference(PyObject_CallFunction(conclude_.get(), "On", handle, backlog));
  }

 private:
  // Makes `last_facts_` the call's, if its kind has been tried.
  bool recall(const Call& call) {
    if (last_facts_ && call.has_facts_of(last_)) return true;
    PyObject* name = PyTuple_GetItem(names_.get(), call.kind);
    const int bits = 64 - __builtin_clzll(call.count);  // the count is never 0
    const Reference kind(name ? Py_BuildValue("(Oii)", name, bits, call.peer) : nullptr);
    if (!kind || PySet_Contains(tried_.get(), kind.get()) != 1) return false;
    last_facts_ = Reference(Py_BuildValue("(OniiiO)", name, Py_ssize_t(call.count), call.datatype,
                                          call.op, call.peer, Py_None));
    last_ = call;
    return bool(last_facts_);
  }

  // All that comes before the launch.
  bool note(const Call& call, const Entry& entry, PyObject* name) const {
    PyObject* caller = entry.caller.get();
    if (log_.get() != Py_None) {
      const Reference when = now(), exchanges = exchanges_.of(log_.get());
      const Reference line = pack(entry.facts.get(), caller, when.get(), exchanges.get());
      if (!line || !stateless::call(add_to_log_, line.get())) return false;
    }
    const Reference current = pack(name, entry.peers.get(), caller);
    if (!current || !count(call)) return false;
    if (call.kind < kSend && !last_collective_.set(backend_.get(), caller)) return false;
    return current_.set(in_flight_.get(), current.get());
  }

  bool count(const Call& call) const {
    if (call.kind < kSend) return collectives_.increment(counts_.get()) >= 0;
    const Reference list = (call.kind == kSend ? sent_ : received_).of(counts_.get());
    PyObject* before = list ? PyList_GetItem(list.get(), call.peer) : nullptr;
    PyObject* after = before ? PyLong_FromLongLong(PyLong_AsLongLong(before) + 1) : nullptr;
    return after && PyList_SetItem(list.get(), call.peer, after) == 0;
  }

  // As `InFlight.add`, or -1.
  Py_ssize_t follow(const Entry& entry, PyObject* name, void* stream) const {
    PyObject* queue = entry.queue.get();
    const Reference calls = calls_.of(queue);
    const Reference add = calls ? add_.of(queue) : Reference();
    const Reference word = add ? word_.of(queue) : Reference();
    const Reference collectives = word ? collectives_.of(counts_.get()) : Reference();
    const Reference when = now();
    const Reference line =
        pack(name, entry.peers.get(), collectives.get(), entry.caller.get(), when.get());
    if (!line || !stateless::call(add, line.get())) return -1;
    const long long number = enqueued_.increment(queue);
    if (number < 0) return -1;
    if (const int code = streams_.write(stream, PyLong_AsVoidPtr(word.get()), uint32_t(number))) {
      PyErr_Format(PyExc_RuntimeError, "cuStreamWriteValue32 failed with CUDA error %d", code);
      return -1;
    }
    return PyObject_Size(calls.get());
  }

  bool has_failed() const { return failure_.of(backend_.get()).get() != Py_None; }

  // As `time.monotonic`.
  static Reference now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return Reference(
        PyFloat_FromDouble(double(time.tv_sec * 1'000'000'000LL + time.tv_nsec) / 1e9));
  }

  Streams streams_;
  Reference names_, backend_, known_, tried_, needs_, counts_, log_, add_to_log_, in_flight_;
  Reference queues_, see_through_, conclude_;
  Attribute caller_{"caller"}, failure_{"failure"}, most_ahead_{"most_ahead"};
  Attribute last_collective_{"last_collective"}, exchanges_{"exchanges"}, current_{"current"};
  Attribute collectives_{"collectives"}, sent_{"sent"}, received_{"received"};
  Attribute calls_{"calls"}, word_{"word"}, enqueued_{"enqueued"}, add_{"add"};
  Call last_{};
  Reference last_facts_;
};

}  // namespace stateless
