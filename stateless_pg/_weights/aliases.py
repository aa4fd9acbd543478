"""Which tensors share memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

from torch import Tensor

from stateless_pg._core import tensors

_Key = TypeVar("_Key", str, tuple[str, int])


def find_ties(given: Iterable[Tensor]) -> dict[int, int]:
    """For each tensor that is the same view of memory as an earlier one, the first one's index."""
    first_at: dict[int, tuple[int, Tensor]] = {}
    first_like: dict[Hashable, int] = {}
    ties = {}
    for index, tensor in enumerate(given):
        earlier, other = first_at.setdefault(tensor.data_ptr(), (index, tensor))
        if earlier != index and tensor.numel():
            first_like.setdefault(_identity(other), earlier)
            if (first := first_like.setdefault(_identity(tensor), index)) != index:
                ties[index] = first
    return ties


def find_overlaps(named: Mapping[_Key, Tensor]) -> set[_Key]:
    """Those that may share an element with another. Views that merely interleave are included."""
    overlapping: set[_Key] = set()
    farthest: set[_Key] = set()
    reach = 0
    for start, name in sorted((tensor.data_ptr(), name) for name, tensor in named.items()):
        if span := tensors.span(named[name]):
            if start < reach:
                overlapping |= {name} | farthest
            if start + span > reach:
                reach, farthest = start + span, {name}
    return overlapping


def _identity(tensor: Tensor) -> Hashable:
    view = tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, view
