"""The NCCL backend's own code on the CPU, over the host library and a stand-in for the GPU."""

import contextlib
import ctypes
import functools
import hashlib
import operator
import os
import secrets
import subprocess
import threading
from pathlib import Path
from unittest import mock

import torch

from stateless_pg import NCCLLibrary, PyNcclCommunicator, host_library_path
from stateless_pg._comm import fast_path
from stateless_pg._comm.backends.nccl import backend as nccl
from stateless_pg._comm.cuda import Shortcuts
from stateless_pg._comm.options import Options
from stateless_pg._core.deadline import Deadline
from stateless_pg._group import GroupBootstrap
from stateless_pg._nccl.library import binding_of

_making = threading.Lock()
_libc = ctypes.CDLL(None)
_CALLS = ("AllReduce", "Reduce", "ReduceScatter", "Broadcast", "AllGather", "Send", "Recv")


@functools.cache
def driver():
    """cuda_stand_in.c, compiled once. A callback in its place would swallow exceptions."""
    source = Path(__file__).with_suffix(".c")
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    built = source.parents[2] / "build" / f"cuda_stand_in-{digest}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        draft = built.with_suffix(f".{secrets.token_hex(8)}")
        compiler = os.environ.get("CC", "cc")
        subprocess.run([compiler, "-O2", "-shared", "-fPIC", source, "-o", draft], check=True)
        draft.replace(built)
    return ctypes.CDLL(str(built))


def address_of(name):
    return ctypes.cast(driver()[name], ctypes.c_void_p).value


class Word(ctypes.Structure):
    _fields_ = (("value", ctypes.c_uint32), ("stream", ctypes.c_size_t))


class Event:
    def __init__(self, gpu, stream):
        self.gpu, self.stream = gpu, stream

    def query(self):
        return not self.gpu.stuck


class Stream:
    device_index = 0

    def __init__(self, handle, gpu=None):
        self.cuda_stream, self.gpu = handle, gpu

    def wait_stream(self, other):
        self.gpu.log.append(f"{self.cuda_stream} waits for {other.cuda_stream}")

    def wait_event(self, event):
        event.gpu.log.append(f"{self.cuda_stream} waits for an event of {event.stream}")

    def record_event(self):
        self.gpu.log.append(f"event on {self.cuda_stream}")
        return Event(self.gpu, self.cuda_stream)


class Counter:
    def __init__(self, gpu):
        self.gpu, self.written, self.arrived = gpu, Word(), 0
        self.address = ctypes.addressof(self.written)

    def write(self, stream, value):
        self.gpu.log.append(f"mark on {stream}")
        self.written.value, self.written.stream = value, stream

    def read(self):
        self.arrived = self.arrived if self.gpu.stuck else self.written.value
        return self.arrived

    def leak(self):
        self.gpu.log.append("leak")


class Gpu:
    """While it is `stuck`, what its streams write does not arrive."""

    def __init__(self):
        self.log, self.stream = [], Stream(0)
        self.current, self.capturing, self.stuck = True, False, False
        self.fault = None
        self._kernel = ctypes.c_int()
        _libc.pthread_spin_init(ctypes.byref(self._kernel), 0)

    def item(self, tensor):
        """As `.item()` does behind `start_kernel`: it spins in C until an abort ends that."""
        _libc.pthread_spin_lock(ctypes.byref(self._kernel))
        return tensor.item()

    def start_kernel(self):
        self.stuck = True
        _libc.pthread_spin_lock(ctypes.byref(self._kernel))

    def end_kernels(self):
        _libc.pthread_spin_unlock(ctypes.byref(self._kernel))

    def can_map(self, tensor):
        return True

    @contextlib.contextmanager
    def _setting(self, name, value, word):
        before = getattr(self, name)
        setattr(self, name, value)
        self.log.append(f"enter {word}")
        yield
        self.log.append(f"leave {word}")
        setattr(self, name, before)

    def guard(self):
        return self._setting("current", True, "device")

    def using(self, stream):
        return self._setting("stream", stream, f"stream {stream.cuda_stream}")

    def adopt_thread(self):
        self.log.append(f"adopt {threading.current_thread().name}")

    def keep_until_done(self, tensors, stream):
        self.log.append(f"keep {len(tensors)} on {stream.cuda_stream}")

    def raise_any_fault(self):
        if self.fault:
            raise self.fault

    def is_current(self):
        return self.current

    def is_capturing(self):
        return self.capturing

    def current_stream(self):
        return self.stream

    def new_stream(self):
        return Stream(7, self)

    def current_stream_handle(self):
        return self.stream.cuda_stream

    def check_stream(self, stream):
        if not hasattr(stream, "cuda_stream"):
            raise ValueError(f"stream must be a Stream, not {stream!r}")
        return stream

    def shortcuts(self):
        status = ctypes.c_int.in_dll(driver(), "capture_status")

        def current_device():
            status.value = self.capturing  # which the fast path asks the driver for next
            return 0 if self.current else 1

        return Shortcuts(
            0,
            current_device,
            lambda index: self.current_stream_handle(),
            Stream,
            lambda tensor, stream: self.keep_until_done([tensor], stream),
            address_of("is_capturing"),
            address_of("write_value"),
        )

    def new_counter(self):
        return Counter(self)


class NativeGpu(Gpu):
    """Its shortcuts are written in C, as a real one's are. It is on stream 0 and notes nothing."""

    def shortcuts(self):
        natives = {"current_device": int, "current_stream": abs, "keep": operator.is_}
        return super().shortcuts()._replace(**natives)


def connect(group, seconds=30.0, check=False, noted=True, blind=False, version=None, gpu=None):
    """If `blind`, a call returns at once, as NCCL's do: it meets no peer, and moves no data."""
    gpu, library = gpu or Gpu(), NCCLLibrary(host_library_path())

    def note(name, function):
        def call(*arguments):
            on = f" on {arguments[-1]}" if name in ("ncclAllReduce", "ncclSend") else ""
            gpu.log.append(name + on)
            return function(*arguments)

        return call

    binding_of(library).version = version or binding_of(library).version
    for name in _CALLS * blind:
        real = binding_of(library).bind("nccl" + name)
        binding_of(library).functions["nccl" + name] = ctypes.CFUNCTYPE(
            ctypes.c_int, *real.argtypes
        )(address_of("enqueue_nothing"))
    abort = binding_of(library).bind("ncclCommAbort")
    binding_of(library).functions["ncclCommAbort"] = lambda comm: (gpu.end_kernels(), abort(comm))[
        1
    ]
    if noted:
        fast_path.trampoline = None
        stages = ("InitRankConfig", "Split", "Finalize", "Destroy", "Abort")
        for name in ("AllReduce", "Send", "GroupStart", "GroupEnd", *(f"Comm{s}" for s in stages)):
            binding_of(library).functions["nccl" + name] = note(
                "nccl" + name, binding_of(library).bind("nccl" + name)
            )
    options = Options(torch.device("cpu"), None, seconds, check=check)
    bootstrap = GroupBootstrap(group, "PyNcclCommunicator()")
    comm_id = group.broadcast_obj(secrets.randbits(62), 0)
    with _making, mock.patch.object(nccl, "Gpu", lambda index: gpu):
        backend = nccl.NcclBackend(bootstrap.monitor, options, library, comm_id)
    backend.connect(bootstrap, Deadline(30))
    comm = PyNcclCommunicator.__new__(PyNcclCommunicator)._begin(options, group, backend)
    return comm, gpu


def communicator(group, backend, blind=False):
    if backend == "nccl":
        return connect(group, noted=False, blind=blind)[0]
    return PyNcclCommunicator(group, "cpu", backend=backend)
