"""The one module that touches `torch.cuda`."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stateless_pg._os import lifetime

Event = torch.cuda.Event
Stream = torch.cuda.Stream

_CAPTURE_MODE_RELAXED = 2
_LAZY_PEER_ACCESS = 1


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class Shortcuts(NamedTuple):
    """For csrc/python/streams.h: what a call needs of a `Gpu`, with no Python in between."""

    device_index: int
    current_device: Callable[[], int]
    #: From a device's index to a handle.
    current_stream: Callable[[int], int]
    #: Its instances have `device_index` and `cuda_stream`.
    stream_type: type
    keep: Callable[[Tensor, Any], object]
    #: The addresses of cuStreamIsCapturing and cuStreamWriteValue32.
    is_capturing: int | None
    write_value: int | None


class Counter:
    """A word of host memory that streams write, and that can be read without a call to CUDA."""

    def __init__(self) -> None:
        self._memory = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.address = self._memory.data_ptr()
        self._word = ctypes.c_uint32.from_address(self.address)
        self._write = _driver()["cuStreamWriteValue32_v2"]
        self._write.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint

    def write(self, stream: int, value: int) -> None:
        """Takes effect once all that is on `stream` now has finished."""
        if code := self._write(stream, self.address, value, 0):
            raise RuntimeError(f"cuStreamWriteValue32 failed with CUDA error {code}")

    def read(self) -> int:
        return self._word.value

    def leak(self) -> None:
        """A write is still to come, so the memory must never be given to anyone else."""
        lifetime.leak(self._memory)


def visible_gpus() -> int:
    """Counted through NVML where torch can, so a process that asks may still fork."""
    return torch.cuda.device_count()


def is_initialized() -> bool:
    return bool(torch.cuda.is_initialized())


def current_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_available() else 0


class Gpu:
    """One device. Making this object does not initialise CUDA."""

    def __init__(self, index: int) -> None:
        self.index = index

    def problem(self) -> str | None:
        """Why this process cannot use it, if it cannot."""
        if torch.version.hip:
            return (
                f"torch {torch.__version__} is a ROCm build, and only NVIDIA's GPUs are supported"
            )
        if not torch.backends.cuda.is_built():
            return f"torch {torch.__version__} was built without CUDA; use device='cpu'"
        if self.index >= (count := visible_gpus()):
            return f"cuda:{self.index} does not exist: {count} GPUs are visible"
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return str(error)
        return None

    def uuid(self) -> str:
        return str(torch.cuda.get_device_properties(self.index).uuid)

    def reduces_fp8(self) -> bool:
        return torch.cuda.get_device_capability(self.index) >= (9, 0)

    def adopt_thread(self) -> None:
        """Make it the device of a thread of ours, whose calls must not spoil a graph capture."""
        torch.cuda.set_device(self.index)
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def is_current(self) -> bool:
        return torch._C._cuda_getDevice() == self.index

    def guard(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.index)

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.index)

    def new_stream(self) -> Stream:
        return torch.cuda.Stream(self.index)

    def current_stream_handle(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.index)  # a Stream takes microseconds

    def is_capturing(self) -> bool:
        return torch._C._cuda_isCurrentStreamCapturing()

    def shortcuts(self) -> Shortcuts:
        is_capturing, write_value = (
            ctypes.cast(_driver()[name], ctypes.c_void_p).value
            for name in ("cuStreamIsCapturing", "cuStreamWriteValue32_v2")
        )
        current = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        keep = Tensor.record_stream
        return Shortcuts(self.index, *current, Stream, keep, is_capturing, write_value)

    def can_map(self, tensor: Tensor) -> bool:
        """Whether its memory is of the kind that other GPUs can map, from CUDA's VMM calls."""
        driver, handle = _driver(), ctypes.c_ulonglong()
        address = ctypes.c_void_p(tensor.data_ptr())
        if driver.cuMemRetainAllocationHandle(ctypes.byref(handle), address):
            return False
        driver.cuMemRelease(handle)
        return True

    def new_counter(self) -> Counter:
        return Counter()

    def check_stream(self, stream: object) -> Stream:
        if isinstance(stream, torch.Stream) and stream.device == torch.device("cuda", self.index):
            return torch.cuda.Stream(
                stream_id=stream.stream_id,
                device_index=stream.device_index,
                device_type=stream.device_type,
            )
        raise ValueError(f"stream must be a torch.cuda.Stream of cuda:{self.index}, not {stream!r}")

    @contextlib.contextmanager
    def using(self, stream: Stream) -> Iterator[None]:
        # Inside the guard, or leaving the stream would create a context on the former device.
        with self.guard(), torch.cuda.stream(stream):
            yield

    def raise_any_fault(self) -> None:
        """Such as a device-side assert, which every later CUDA call reports."""
        self.current_stream().query()

    def keep_until_done(self, tensors: Iterable[Tensor], stream: Stream) -> None:
        """The allocator must not hand out their memory again while `stream` still uses it."""
        for tensor in tensors:
            tensor.record_stream(stream)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class SharedMemory:
    """A GPU's memory, lent between processes by CUDA IPC.

    It comes from the driver. A handle to torch's would open the neighbouring tensors too, cannot be
    had for expandable segments, and leaves a block stranded if its borrower is killed.
    """

    def __init__(self, index: int) -> None:
        self._gpu = Gpu(index)
        #: Each address, with the driver's function that lets go of it.
        self._held: list[tuple[str, ctypes.c_uint64]] = []

    def place(self) -> str:
        return self._gpu.uuid()

    def lend(self, nbytes: int) -> tuple[Tensor, bytes]:
        address, handle = ctypes.c_uint64(), _IpcHandle()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
        self._held.append(("cuMemFree_v2", address))
        self._call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        return self._tensor(address.value, nbytes), bytes(handle)

    def borrow(self, handle: bytes, nbytes: int) -> Tensor:
        address, opened = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(handle)
        self._call("cuIpcOpenMemHandle_v2", ctypes.byref(address), opened, _LAZY_PEER_ACCESS)
        self._held.append(("cuIpcCloseMemHandle", address))
        return self._tensor(address.value, nbytes)

    def synchronize(self) -> None:
        self._gpu.current_stream().synchronize()

    def release(self) -> None:
        while self._held:
            with contextlib.suppress(RuntimeError):  # after a fault, the context has gone with it
                self._call(*self._held.pop())

    def _call(self, name: str, *arguments: object) -> None:
        with self._gpu.guard():
            self.synchronize()  # which also makes the device's context this thread's
            if code := _driver()[name](*arguments):
                raise RuntimeError(f"{name} failed with CUDA error {code}")

    def _tensor(self, address: int, nbytes: int) -> Tensor:
        layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        with self._gpu.guard():
            tensor = torch.as_tensor(
                SimpleNamespace(__cuda_array_interface__=layout),
                device=torch.device("cuda", self._gpu.index),
            )
        if tensor.data_ptr() != address:  # torch copies what it takes to be on another device
            raise RuntimeError(f"the shared memory is not on cuda:{self._gpu.index}")
        return tensor


def gpu_name(index: int) -> str:
    return torch.cuda.get_device_name(index)


def device_seconds(enqueue: Callable[[], object], wait: Callable[[], object]) -> float:
    """How long the current stream takes over what `enqueue` puts on it.

    `wait` waits for that work in a way that ends if a peer dies, which an event's wait does not.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    enqueue()
    end.record()
    wait()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


@contextlib.contextmanager
def captured(enqueue: Callable[[], object]) -> Iterator[Callable[[], None]]:
    """What replays `enqueue`'s work from a graph. NCCL cannot end until the graph is freed."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            enqueue()
        yield graph.replay
    finally:
        graph.reset()
