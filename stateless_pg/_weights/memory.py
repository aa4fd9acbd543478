"""Fresh memory. On the CPU, faulting it in a small page at a time costs more than the transfer."""

from __future__ import annotations

import ctypes
import mmap
import os

import torch
from torch import Tensor

from stateless_pg._weights.manifest import Manifest, TensorMeta

_HUGE_FROM_BYTES = 4 << 20
#: Much of a tensor of these sizes lies in small pages, which one call can fault in together.
_POPULATED_BYTES = range(256 << 10, 32 << 20)
_MADV_POPULATE_WRITE = 23

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def too_large(manifest: Manifest, device: torch.device) -> str | None:
    """A GPU refuses what it cannot hold, but Linux may promise it and then kill the process."""
    most = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    for name, meta in zip(manifest.names, manifest.metas, strict=True):
        if meta.nbytes > most and device.type == "cpu":
            return f"{name!r}, {meta}, is larger than the host's memory"
    return None


def empty(meta: TensorMeta, device: torch.device) -> Tensor:
    tensor = torch.empty(size=meta.shape, dtype=meta.dtype, device=device)
    if meta.nbytes >= _HUGE_FROM_BYTES and tensor.is_cpu:
        _advise(tensor, mmap.MADV_HUGEPAGE)
    if meta.nbytes in _POPULATED_BYTES and tensor.is_cpu:
        _advise(tensor, _MADV_POPULATE_WRITE)
    return tensor


def zeros(nbytes: int, device: torch.device) -> Tensor:
    """On the CPU, a large one costs only as much as is used of it."""
    if nbytes < _HUGE_FROM_BYTES or device.type != "cpu":
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)
    tensor = torch.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), dtype=torch.uint8)
    _advise(tensor, mmap.MADV_HUGEPAGE)
    return tensor


def _advise(tensor: Tensor, advice: int) -> None:
    """A kernel that does not know the advice refuses it, and nothing is lost."""
    skipped = -tensor.data_ptr() % mmap.PAGESIZE
    length = (tensor.nbytes - skipped) & -mmap.PAGESIZE
    _madvise(tensor.data_ptr() + skipped, length, advice)
