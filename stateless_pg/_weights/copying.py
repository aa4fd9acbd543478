"""Moves the values of any tensor, in row-major order, to and from flat bytes on any device."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from stateless_pg._core import tensors
from stateless_pg._core.tensors import is_plain

_memmove = ctypes.memmove


def as_bytes(plain: Tensor) -> Tensor:
    return plain.detach().as_strided((plain.numel(),), (1,)).view(torch.uint8)


def pack(bucket: Tensor, places: Iterable[tuple[Tensor, int]]) -> None:
    """Copy each whole tensor to its offset. On the CPU, views would cost more than the copies."""
    base = bucket.data_ptr() if bucket.is_cpu else 0
    for tensor, offset in places:
        if base and tensor.is_cpu and is_plain(tensor):
            _memmove(base + offset, tensor.data_ptr(), tensor.nbytes)
        else:
            read(bucket[offset : offset + tensor.nbytes], tensor, 0)


def unpack(bucket: Tensor, places: Iterable[tuple[Tensor, int]]) -> None:
    base = bucket.data_ptr() if bucket.is_cpu else 0
    for tensor, offset in places:
        if base and tensor.is_cpu and is_plain(tensor):
            _memmove(tensor.data_ptr(), base + offset, tensor.nbytes)
        else:
            write(bucket[offset : offset + tensor.nbytes], tensor, 0)


def read(flat: Tensor, tensor: Tensor, start: int, dtype: torch.dtype | None = None) -> None:
    """Fill `flat` with the tensor's bytes from `start` on, or with those it has as `dtype`."""
    for values, block in _matching(flat, tensor, start, dtype or tensor.dtype):
        tensors.copy(values, block)


def write(flat: Tensor, tensor: Tensor, start: int, dtype: torch.dtype | None = None) -> None:
    for values, block in _matching(flat, tensor, start, dtype or tensor.dtype):
        tensors.copy(block, values)


def holds(flat: Tensor, tensor: Tensor, start: int) -> bool:
    """Whether `write` would change no bit."""
    if is_plain(tensor) and tensor.device == flat.device:
        own = as_bytes(tensor)[start : start + len(flat)]
    else:
        own = torch.empty_like(flat)
        read(own, tensor, start)
    if not (len(flat) | int(own.storage_offset() | flat.storage_offset())) % 8:  # type: ignore[operator]
        own, flat = own.view(torch.int64), flat.view(torch.int64)
    return torch.equal(own, flat)


def checksum(flat: Tensor, earlier: int) -> int:
    return zlib.crc32(flat.cpu().numpy().data, earlier)


def _matching(
    flat: Tensor, tensor: Tensor, start: int, dtype: torch.dtype
) -> Iterator[tuple[Tensor, Tensor]]:
    values, first, at = flat.view(dtype), start // dtype.itemsize, 0
    for block in _blocks(tensor.detach(), first, first + len(values)):
        yield values[at : at + block.numel()].view(block.shape), block
        at += block.numel()


def _blocks(tensor: Tensor, start: int, stop: int) -> Iterator[Tensor]:
    """Views that hold elements `start` to `stop`: part of a row, whole rows, and part of a row."""
    if stop - start == tensor.numel():
        yield tensor
    elif tensor.is_contiguous():
        yield tensor.view(-1)[start:stop]
    else:
        row = tensor.numel() // len(tensor)
        while start < stop:
            index, within = divmod(start, row)
            if not within and (rows := (stop - start) // row):
                yield tensor[index : index + rows]
                start += rows * row
            else:
                count = min(row - within, stop - start)
                yield from _blocks(tensor[index], within, within + count)
                start += count
