"""Strided tensors.

Their bytes are moved by NumPy. torch has no copy kernel for some dtypes, and its kernels use
OpenMP, which can hang in a forked child.
"""

import ctypes
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from . import arrays, notices
from .format import Buffer, Node, Payload, Tag, require, require_shape
from .torch_values import build_dtype, dtype_name

QUANTIZED_DTYPES = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
SHRUNK = "a tensor's storage has been freed or shrunk, and does not hold its elements"

_HUGE_PAGES_FROM_BYTES = 4 << 20
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class _Memory:
    """Lends a tensor's memory to NumPy. `Tensor.numpy` would stop it from ever being resized."""

    def __init__(self, tensor: torch.Tensor, shape: list[int], strides: list[int]) -> None:
        self._storage = tensor.untyped_storage()
        width = tensor.element_size()
        _require_storage(tensor, shape, strides)
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "typestr": "<c16" if width == 16 else f"<i{width}",
            "shape": tuple(shape),
            "strides": tuple(stride * width for stride in strides),
        }


def _require_storage(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> None:
    last = tensor.storage_offset() + sum(
        (size - 1) * stride for size, stride in zip(shape, strides, strict=True)
    )
    require((last + 1) * tensor.element_size() <= tensor.untyped_storage().nbytes(), SHRUNK)


def leading_elements(tensor: torch.Tensor, count: int) -> NDArray[Any]:
    """A view of `count` elements of storage, starting at the tensor's first."""
    return np.asarray(_Memory(tensor, [count], [1])) if count else np.empty(0, np.uint8)


def read(tensor: torch.Tensor, order: list[int]) -> Buffer:
    """The elements' bytes, with the dimensions taken in `order`."""
    if not tensor.numel():
        return b""
    if tensor._is_zerotensor():  # autograd's zeros, which have no memory
        return bytes(tensor.numel() * tensor.element_size())
    if tensor.is_conj() or tensor.is_neg():
        _require_storage(tensor, tensor.shape, tensor.stride())  # torch's kernels do not check
        tensor = tensor.detach().resolve_conj().resolve_neg()
    shape, strides = tensor.shape, tensor.stride()
    dims = [dim for dim in order if shape[dim] != 1]  # NumPy 1 stops at 32 dimensions
    memory = _Memory(tensor, [shape[dim] for dim in dims], [strides[dim] for dim in dims])
    return arrays.flat_bytes(np.asarray(memory))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Dimensions from outermost to innermost, or in their own order if there are gaps."""
    dims, strides = list(range(tensor.dim())), tensor.stride()
    if tensor.is_contiguous():
        return dims
    shape = tensor.shape
    order = sorted(dims, key=lambda dim: (-strides[dim], shape[dim] == 1))
    return order if is_packed(tensor, order) else dims


def is_packed(tensor: torch.Tensor, order: list[int]) -> bool:
    shape, strides = list(tensor.shape), tensor.stride()
    packed = _packed_strides(shape, order)
    return all(shape[dim] == 1 or strides[dim] == packed[dim] for dim in order)


def _packed_strides(shape: list[int], order: list[int]) -> list[int]:
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return strides


def strides_of(shape: Any, order: Any) -> list[int]:
    """Check a received shape and order, and return the strides that they imply."""
    require_shape(shape)
    require_shape(order)
    require(sorted(order) == list(range(len(shape))), "a tensor's order is not a permutation")
    return _packed_strides(shape, order)


def split(tensor: torch.Tensor) -> Node:
    shape, order = list(tensor.shape), memory_order(tensor)
    require_shape(shape)
    payload = Payload(tensor.numel() * tensor.element_size(), lambda: read(tensor, order))
    return Tag.DENSE, dtype_name(tensor.dtype), shape, order, payload


def build(name: Any, shape: Any, order: Any, payload: memoryview) -> torch.Tensor:
    dtype, strides = build_dtype(name), strides_of(shape, order)
    require(dtype not in QUANTIZED_DTYPES, "a quantized tensor has no scale")
    require(math.prod(shape) * dtype.itemsize == len(payload), "a tensor has the wrong size")
    if dtype.is_complex and dtype.itemsize == 4:
        notices.spend(_make_complex32)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if len(payload) >= _HUGE_PAGES_FROM_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        # Page faults cost several times the copy. NumPy gives this hint itself; torch does not.
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(tensor.data_ptr() + skip, len(payload) - skip, mmap.MADV_HUGEPAGE)
    arrays.fill(leading_elements(tensor, tensor.numel()), payload)
    return tensor


def require_dense(*parts: Any) -> None:
    """Check the received parts of a composite tensor."""
    for part in parts:
        require(
            type(part) is torch.Tensor
            and part.layout is torch.strided
            and not (part.is_nested or part.is_quantized or part.requires_grad),
            "a part of a tensor is not a plain dense tensor",
        )


def indices_of(tensor: torch.Tensor) -> NDArray[np.int64]:
    """The values of an index tensor, to be checked."""
    require(tensor.dtype in (torch.int32, torch.int64), "indices must be int32 or int64")
    data = read(tensor, list(range(tensor.dim())))
    values = np.frombuffer(data, f"<i{tensor.element_size()}")
    return values.astype(np.int64, copy=False).reshape(tuple(tensor.shape))


def _make_complex32() -> torch.Tensor:
    return torch.empty(1, dtype=torch.complex32, device="cpu")
