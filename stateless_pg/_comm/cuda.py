"""The one module that touches `torch.cuda`."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

Stream = torch.cuda.Stream

_CAPTURE_MODE_RELAXED = 2


class Event(Protocol):
    def query(self) -> bool: ...

    def record(self, stream: Any) -> None: ...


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
        self._streams: dict[int, Stream] = {}

    def problem(self) -> str | None:
        """Why this process cannot use it, if it cannot."""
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
        """Make it the device of a thread of ours, whose queries must not spoil a graph capture."""
        torch.cuda.set_device(self.index)
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def is_current(self) -> bool:
        return torch._C._cuda_getDevice() == self.index

    def guard(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.index)

    def current_stream(self) -> Stream:
        # Building a Stream costs microseconds, so they are kept by handle.
        handle = torch._C._cuda_getCurrentRawStream(self.index)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self.index)
        return self._streams[handle]

    def is_capturing(self) -> bool:
        return torch._C._cuda_isCurrentStreamCapturing()

    def can_map(self, tensor: Tensor) -> bool:
        """Whether its memory is of the kind that other GPUs can map, from CUDA's VMM calls."""
        driver, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_ulonglong()
        address = ctypes.c_void_p(tensor.data_ptr())
        if driver.cuMemRetainAllocationHandle(ctypes.byref(handle), address):
            return False
        driver.cuMemRelease(handle)
        return True

    def new_event(self) -> Event:
        return torch.cuda.Event()

    def check_stream(self, stream: object) -> Stream:
        if isinstance(stream, torch.Stream) and stream.device == torch.device("cuda", self.index):
            return torch.cuda.Stream(
                stream_id=stream.stream_id,
                device_index=stream.device_index,
                device_type=stream.device_type,
            )
        raise ValueError(f"stream must be a torch.cuda.Stream of cuda:{self.index}, not {stream!r}")

    def using(self, stream: Stream) -> AbstractContextManager[object]:
        return (
            contextlib.nullcontext()
            if stream == self.current_stream()
            else torch.cuda.stream(stream)
        )

    def keep_until_done(self, tensors: Iterable[Tensor], stream: Stream) -> None:
        """The allocator must not hand out their memory again while `stream` still uses it."""
        for tensor in tensors:
            tensor.record_stream(stream)
