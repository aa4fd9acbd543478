"""Sparse tensors.

torch's kernels trust the indices, so a bad one is a wild write. The receiver checks them, and the
sender does too, so that the rank with the broken tensor is the one that hears about it. The
public constructors are avoided because `check_invariants` works by flipping a global flag.
"""

from typing import Any

import numpy as np
import torch

from . import dense, notices
from .format import MAX_EMPTY_ITEMS, Node, Tag, require, require_fit, require_shape

_COMPRESSED = {
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
    "bsc": torch.sparse_bsc,
}
COMPRESSED_NAMES = {layout: name for name, layout in _COMPRESSED.items()}


def split_coo(tensor: torch.Tensor) -> Node:
    fields = list(tensor.shape), tensor.is_coalesced(), tensor._indices(), tensor._values()
    _check_coo(*fields)
    return Tag.COO, *fields


def build_coo(shape: Any, coalesced: Any, indices: Any, values: Any) -> torch.Tensor:
    _check_coo(shape, coalesced, indices, values)
    tensor: torch.Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        len(indices),
        values.dim() - 1,
        shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=coalesced,
    )
    return tensor


def _check_coo(shape: Any, coalesced: Any, indices: Any, values: Any) -> None:
    require_shape(shape)
    dense.require_dense(indices, values)
    require(
        type(coalesced) is bool
        and indices.dtype is torch.int64
        and indices.dim() == 2
        and len(indices) <= len(shape)
        and list(values.shape) == [indices.shape[1], *shape[len(indices) :]],
        "a sparse tensor's indices and values do not fit its shape",
    )
    if not indices.numel():
        require(not coalesced or len(values) <= 1, "a coalesced tensor repeats an index")
        require(
            values.numel() or len(values) <= MAX_EMPTY_ITEMS,
            "a sparse tensor has too many entries of no size",
        )
        return
    require_fit(indices.nbytes)
    rows = dense.indices_of(indices)
    require(
        rows.min() >= 0 and (rows.max(axis=1) < shape[: len(rows)]).all(),
        "a sparse tensor has an index out of range",
    )
    if coalesced:
        ascending = np.zeros(rows.shape[1] - 1, bool)
        for row in rows[::-1]:
            ascending = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & ascending)
        require(ascending.all(), "a coalesced tensor's indices are not sorted and distinct")


def split_compressed(tensor: torch.Tensor) -> Node:
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        starts, indices = tensor.crow_indices(), tensor.col_indices()
    else:
        starts, indices = tensor.ccol_indices(), tensor.row_indices()
    name = COMPRESSED_NAMES[tensor.layout]
    fields = name, list(tensor.shape), starts, indices, tensor.values().detach()
    _check_compressed(*fields)
    return Tag.COMPRESSED, *fields


def build_compressed(name: Any, shape: Any, starts: Any, indices: Any, values: Any) -> torch.Tensor:
    _check_compressed(name, shape, starts, indices, values)
    notices.spend(_make_compressed)
    tensor: torch.Tensor = torch.ops.aten._sparse_compressed_tensor_unsafe(
        starts.contiguous(),
        indices.contiguous(),
        values,
        shape,
        dtype=values.dtype,
        layout=_COMPRESSED[name],
        device=values.device,
    )
    return tensor


def _check_compressed(name: Any, shape: Any, starts: Any, indices: Any, values: Any) -> None:
    require(type(name) is str and name in _COMPRESSED, "a sparse layout is unknown")
    require_shape(shape)
    dense.require_dense(starts, indices, values)
    misfit = "a sparse tensor's indices and values do not fit its shape"
    rank = starts.dim() - 1
    require(0 <= rank <= len(shape) - 2 and indices.dim() == rank + 1, misfit)
    batch, (rows, columns), rest = shape[:rank], shape[rank : rank + 2], shape[rank + 2 :]
    count = indices.shape[-1]
    block = list(values.shape[rank + 1 : rank + 3]) if name in ("bsr", "bsc") else []
    if name in ("bsr", "bsc"):
        require(len(block) == 2 and all(block) and not rows % block[0] + columns % block[1], misfit)
        rows, columns = rows // block[0], columns // block[1]
    lines, width = (rows, columns) if name in ("csr", "bsr") else (columns, rows)
    require(
        starts.dtype is indices.dtype
        and list(starts.shape) == [*batch, lines + 1]
        and list(indices.shape) == [*batch, count]
        and list(values.shape) == [*batch, count, *block, *rest],
        misfit,
    )
    require_fit(starts.nbytes + indices.nbytes)
    offsets, positions = dense.indices_of(starts), dense.indices_of(indices)
    if not offsets.size:
        return
    # Order within a line is not checked: torch's own matrix product leaves it unsorted.
    lengths = np.diff(offsets)
    require(
        offsets.min() >= 0
        and (offsets[..., 0] == 0).all()
        and (offsets[..., -1] == count).all()
        and ((lengths >= 0) & (lengths <= width)).all()
        and ((positions >= 0) & (positions < width)).all(),
        "a sparse tensor has an index out of range",
    )


def _make_compressed() -> torch.Tensor:
    # Not through torch.ops, whose warnings go straight to stderr.
    return torch.zeros(1, 1, device="cpu").to_sparse_csr()
