"""The NCCL backend's own code on the CPU, over the host library and a stand-in for the GPU."""

import contextlib
import ctypes
import secrets
import threading

import torch

from stateless_pg import NCCLLibrary, PyNcclCommunicator, host_library_path
from stateless_pg._comm import fast_path
from stateless_pg._comm.backends.nccl.backend import NcclBackend
from stateless_pg._comm.backends.nccl.call_checks import CallChecks
from stateless_pg._comm.link import Link
from stateless_pg._comm.setup.connect import Setup
from stateless_pg._core.deadline import Deadline

_libc = ctypes.CDLL(None)
_CALLS = ("AllReduce", "Reduce", "ReduceScatter", "Broadcast", "AllGather", "Send", "Recv")
_ENQUEUE = ctypes.cast(_libc.sched_yield, ctypes.c_void_p).value


class Stream:
    def __init__(self, handle):
        self.cuda_stream = handle


class Gpu:
    """It is its own counter too. While `stuck`, what is written does not arrive."""

    def __init__(self):
        self.log, self.stream = [], Stream(0)
        self.current, self.capturing, self.stuck = True, False, False
        self.written = self.arrived = 0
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

    def write(self, stream, value):
        self.log.append(f"mark on {stream}")
        self.written = value

    def read(self):
        self.arrived = self.arrived if self.stuck else self.written
        return self.arrived

    def leak(self):
        self.log.append("leak")

    def raise_any_fault(self):
        if self.fault:
            raise self.fault

    def is_current(self):
        return self.current

    def is_capturing(self):
        return self.capturing

    def current_stream(self):
        return self.stream

    def current_stream_handle(self):
        return self.stream.cuda_stream

    def check_stream(self, stream):
        if not hasattr(stream, "cuda_stream"):
            raise ValueError(f"stream must be a Stream, not {stream!r}")
        return stream

    def new_counter(self):
        return self


def connect(group, seconds=30.0, check=False, noted=True, blind=False, version=None):
    """If `blind`, a call returns at once, as NCCL's do: it meets no peer, and moves no data."""
    gpu, library = Gpu(), NCCLLibrary(host_library_path())

    def note(name, function):
        def call(*arguments):
            on = f" on {arguments[-1]}" if name in ("ncclAllReduce", "ncclSend") else ""
            gpu.log.append(name + on)
            return function(*arguments)

        return call

    library._version = version or library._version
    for name in _CALLS * blind:
        real = library._bind("nccl" + name)
        library._functions["nccl" + name] = ctypes.CFUNCTYPE(ctypes.c_int, *real.argtypes)(_ENQUEUE)
    abort = library._bind("ncclCommAbort")
    library._functions["ncclCommAbort"] = lambda comm: (gpu.end_kernels(), abort(comm))[1]
    if noted:
        fast_path.trampoline = None
        stages = ("InitRankConfig", "Split", "Finalize", "Destroy", "Abort")
        for name in ("AllReduce", "Send", "GroupStart", "GroupEnd", *(f"Comm{s}" for s in stages)):
            library._functions["nccl" + name] = note("nccl" + name, library._bind("nccl" + name))
    unique_id, channel = group.broadcast_obj((library.ncclGetUniqueId(), secrets.randbits(62)), 0)
    backend = NcclBackend(Link.of_group(group), seconds, library, gpu, channel, blocking=True)
    backend.connect(unique_id, Deadline(30))
    backend.checks = CallChecks(group, Deadline(30)) if check else None
    setup = Setup(torch.device("cpu"), None, seconds)
    comm = PyNcclCommunicator.__new__(PyNcclCommunicator)._begin(setup, group, backend, library)
    group.barrier()
    return comm, gpu


def communicator(group, backend, blind=False):
    if backend == "nccl":
        return connect(group, noted=False, blind=blind)[0]
    return PyNcclCommunicator(group, "cpu", backend=backend)
