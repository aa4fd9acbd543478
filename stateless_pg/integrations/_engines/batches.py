"""Cuts a stream of weights into batches, each of which is one request to the server.

The server must be told a batch's names, dtypes and shapes before its data, and a lazy source's
tensor is valid only until the next. So tensors are copied into one bucket as they come.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from stateless_pg._comm.cuda import Gpu
from stateless_pg._core import tensors
from stateless_pg._core.text import dtype_name
from stateless_pg._weights.copying import as_bytes
from stateless_pg._weights.manifest import Manifest, meta_of
from stateless_pg._weights.source import Pairs
from stateless_pg._weights.source_pass import SourcePass

ALIGNMENT = 16

#: Those that vLLM's communicator can broadcast as they are.
_UNPACKED_DTYPES = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


class Layout(enum.Enum):
    """How a server reads the tensors of one request."""

    #: A broadcast for each. With any other layout, a batch is one broadcast of bytes.
    UNPACKED = enum.auto()
    #: Each starts at a multiple of `ALIGNMENT`.
    PADDED = enum.auto()
    #: End to end, so a batch ends before a tensor that would not start at a multiple of its items.
    FLAT = enum.auto()
    #: A batch ends where padding would be needed, so it is both `PADDED` and `FLAT`.
    EITHER = enum.auto()
    #: A batch is one tensor, which leaves a layout no offset to choose.
    SINGLY = enum.auto()


@dataclass
class Batch:
    """Valid until the next is asked for."""

    names: list[str] = field(default_factory=list)
    dtype_names: list[str] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)
    broadcasts: list[Tensor] = field(default_factory=list)
    #: Without padding.
    nbytes: int = 0

    def announce(self, name: str, tensor: Tensor) -> None:
        self.names.append(name)
        self.dtype_names.append(dtype_name(tensor.dtype))
        self.shapes.append(list(tensor.shape))
        self.nbytes += tensor.nbytes


def checked(source_pass: SourcePass, layout: Layout) -> tuple[Pairs, Manifest | None]:
    """Unless it is lazy, all of it is listed now, so a bad tensor is refused before any is sent."""
    pairs: Pairs = source_pass if source_pass.listed is None else iter(source_pass.listed.items())
    if layout is Layout.UNPACKED:
        pairs = map(_receivable_unpacked, pairs)
    if source_pass.listed is None:
        return pairs, None
    known = dict(pairs)
    metas = [meta_of(tensor.dtype, tensor.shape) for tensor in known.values()]
    return iter(known.items()), Manifest(list(known), metas)


def batches(
    pairs: Pairs, manifest: Manifest | None, layout: Layout, device: torch.device, size: int
) -> Iterator[Batch]:
    """None is without names, which to the server would mean "the same as last time"."""
    if manifest is not None:
        size = min(size, sum(_aligned(f.nbytes) for f in manifest.metas if f.nbytes <= size))
    bucket = _Bucket(torch.empty(size, dtype=torch.uint8, device=device), layout)
    for name, tensor in pairs:
        bucket.follow_stream()
        if bucket.batch.names and not bucket.takes(tensor):
            yield bucket.seal()
        if bucket.takes(tensor):
            bucket.add(name, tensor)
        else:
            yield from _alone(name, tensor, layout, device)
        del tensor  # the source may need its memory to make the next
    bucket.follow_stream()
    if bucket.batch.names:
        yield bucket.seal()


class _Bucket:
    def __init__(self, memory: Tensor, layout: Layout) -> None:
        self.batch = Batch()
        self._memory = memory
        self._layout = layout
        self._end = 0
        self._gpu = Gpu(memory.device.index) if memory.is_cuda else None
        self._stream = self._gpu.current_stream() if self._gpu else None

    @property
    def _start(self) -> int:
        return self._end if self._layout is Layout.FLAT else _aligned(self._end)

    def follow_stream(self) -> None:
        """A lazy source may change the current stream, which must then wait for earlier copies."""
        if self._gpu and self._stream and (stream := self._gpu.current_stream()) != self._stream:
            stream.wait_stream(self._stream)
            self._gpu.keep_until_done([self._memory], stream)
            self._stream = stream

    def takes(self, tensor: Tensor) -> bool:
        start = self._start
        if self._layout is Layout.EITHER and start != self._end:
            return False
        if start % tensor.itemsize:
            return False
        if self._layout is Layout.SINGLY and self.batch.names:
            return False
        return start + tensor.nbytes <= len(self._memory)

    def add(self, name: str, tensor: Tensor) -> None:
        start = self._start
        place = self._memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        if tensor.nbytes:  # an empty one is not padded for
            tensors.copy(place, tensor)
            self._end = start + tensor.nbytes
        self.batch.announce(name, tensor)
        if self._layout is Layout.UNPACKED:
            self.batch.broadcasts.append(place)

    def seal(self) -> Batch:
        batch, end = self.batch, self._end
        self.batch, self._end = Batch(), 0
        # Only a server that does not pad makes a call for no bytes. To NCCL that is no call at all.
        if self._layout is not Layout.UNPACKED and (end or self._layout is not Layout.PADDED):
            batch.broadcasts.append(self._memory[:end])
        return batch


def _alone(name: str, tensor: Tensor, layout: Layout, device: torch.device) -> Iterator[Batch]:
    """A tensor that is larger than the bucket goes from its own memory, if that will do."""
    data = tensor.detach()
    if data.device != device or not tensors.is_plain(data):
        data = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        tensors.copy(data, tensor)
    batch = Batch(broadcasts=[data if layout is Layout.UNPACKED else as_bytes(data)])
    batch.announce(name, tensor)
    yield batch
    batch.broadcasts.clear()  # the caller still has the batch while the source makes the next


def _receivable_unpacked(pair: tuple[str, Tensor]) -> tuple[str, Tensor]:
    name, tensor = pair
    if tensor.dtype not in _UNPACKED_DTYPES:
        raise TypeError(f"{name!r} is {tensor.dtype}, which vLLM receives only with packed=True")
    return pair


def _aligned(offset: int) -> int:
    return -(-offset // ALIGNMENT) * ALIGNMENT
