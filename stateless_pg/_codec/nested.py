"""Nested tensors, in the strided and the jagged layout."""

from typing import Any

import numpy as np
import torch

from . import dense, notices
from .format import Node, Tag, require
from .torch_values import build_dtype, dtype_name


def split_nested(tensor: torch.Tensor) -> Node:
    return Tag.NESTED, dtype_name(tensor.dtype), *tensor.unbind()


def build_nested(name: Any, *parts: Any) -> torch.Tensor:
    dtype = build_dtype(name)
    dense.require_dense(*parts)
    require(
        dtype not in dense.QUANTIZED_DTYPES and all(part.dtype is dtype for part in parts),
        "a nested tensor has the wrong dtype",
    )
    notices.spend(_make_nested)
    return torch.nested.nested_tensor(list(parts), dtype=dtype, device="cpu")


def split_jagged(tensor: Any) -> Node:
    fields = tensor._ragged_idx, tensor._values.detach(), tensor.offsets(), tensor.lengths()
    _check_jagged(*fields)
    return Tag.JAGGED, *fields


def build_jagged(dim: Any, values: Any, offsets: Any, lengths: Any) -> torch.Tensor:
    _check_jagged(dim, values, offsets, lengths)
    # The public constructor makes a view, which imports the compiler stack and logs a warning.
    from torch.nested._internal.nested_tensor import NestedTensor

    with torch.device("cpu"):  # torch 2.8 imports its compiler here, which fails under "meta"
        return NestedTensor(values, offsets, lengths=lengths, _ragged_idx=dim)


def _check_jagged(dim: Any, values: Any, offsets: Any, lengths: Any) -> None:
    dense.require_dense(values, offsets)
    require(
        type(dim) is int and 1 <= dim <= values.dim() and offsets.dim() == 1 and len(offsets),
        "a jagged tensor has a bad shape",
    )
    starts, total = dense.indices_of(offsets), values.shape[dim - 1]
    if lengths is None:
        sizes = np.diff(starts)
    else:
        dense.require_dense(lengths)
        require(lengths.shape == (len(starts) - 1,), "a jagged tensor has a bad shape")
        sizes, starts = dense.indices_of(lengths), starts[:-1]
    require(
        ((starts >= 0) & (starts <= total)).all()
        and ((sizes >= 0) & (sizes <= total - starts[: len(sizes)])).all(),
        "a jagged tensor has an offset out of range",
    )


def _make_nested() -> torch.Tensor:
    return torch.nested.nested_tensor([torch.empty(1, device="cpu")])
