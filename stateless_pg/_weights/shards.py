"""Values of which a rank holds only some boxes: `Slice`s and `DTensor`s."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stateless_pg._core import arguments, tensors
from stateless_pg._weights import placements
from stateless_pg._weights.boxes import Box, find_gap, find_overlap
from stateless_pg._weights.manifest import TensorMeta, meta_as_sent, meta_of


class Slice:
    """`tensor` is the box that starts at `offsets` in a larger tensor, of shape `full_shape`.

    It may be any view, such as some rows of a fused weight.
    """

    __slots__ = ("full_shape", "offsets", "tensor")

    def __init__(self, tensor: Tensor, full_shape: Sequence[int], offsets: Sequence[int]) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"a Slice needs a torch.Tensor, not a {type(tensor).__name__}")
        self.tensor = tensor
        self.full_shape = _integers(full_shape, "full_shape")
        self.offsets = _integers(offsets, "offsets")
        self.box()

    def box(self) -> Box:
        shape, full, offsets = self.tensor.shape, self.full_shape, self.offsets
        if not len(shape) == len(full) == len(offsets):
            raise ValueError(f"{self!r} needs one size and one offset for each dimension")
        if (box := _box_inside(tuple(full), tuple(offsets), shape)) is None:
            raise ValueError(f"{self!r} does not lie inside its full shape; leave out any padding")
        return box

    def __repr__(self) -> str:
        place = f"full_shape={list(self.full_shape)}, offsets={list(self.offsets)}"
        return f"Slice(a tensor of shape {list(self.tensor.shape)}, {place})"


class Sharded(NamedTuple):
    """What a rank holds of one tensor. No box is empty."""

    #: Of the whole tensor.
    meta: TensorMeta
    boxes: tuple[Box, ...]
    #: A plain view for each box.
    parts: Sequence[Tensor]
    #: Why its boxes cannot be known. Every rank is told, as others hold the same tensor.
    problem: str | None = None
    #: The `DTensor` that it describes, if any.
    wrapper: Tensor | None = None
    #: Whether torch says where its boxes lie, rather than the caller.
    placed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.meta.shape


Value = Tensor | Sharded


def describe(name: str, value: object) -> Sharded | None:
    """None for what is neither kind."""
    if isinstance(value, Slice):
        return _of_slices(name, [value])
    if isinstance(value, (list, tuple)) and value and all(isinstance(v, Slice) for v in value):
        return _of_slices(name, value)
    # A class that nobody has imported has no instances.
    if isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        return _of_dtensor(name, value)
    return None


def as_sharded(value: Value) -> Sharded:
    if isinstance(value, Sharded):
        return value
    meta = meta_as_sent(value)
    return Sharded(meta, _whole(meta.shape), (value,)) if meta.nbytes else Sharded(meta, (), ())


def assembled(name: str, value: Value) -> Tensor:
    """For a rank that sends whole tensors alone."""
    if not isinstance(value, Sharded):
        return value
    meta, boxes, parts, problem, *_ = value
    whole = Box.whole(meta.shape)
    if problem:
        raise ValueError(problem)
    if boxes == (whole,):
        return parts[0]
    if len(boxes) > 1 and (pair := find_overlap(boxes)):
        raise ValueError(f"the boxes {boxes[pair[0]]} and {boxes[pair[1]]} of {name!r} overlap")
    if sum(map(Box.numel, boxes)) < whole.numel():
        raise ValueError(f"no sender holds the box {find_gap(whole, boxes)} of {name!r}")
    tensor = torch.empty(meta.shape, dtype=meta.dtype, device=parts[0].device if parts else "cpu")
    for box, part in zip(boxes, parts, strict=True):
        tensors.copy(tensor[box.within(whole)], part)
    return tensor


def with_values(name: str, tensor: Tensor) -> Tensor:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{name!r} has no values: it is uninitialised, or on the meta device")
    return tensors.check(tensor, repr(name), tensor.device)


@functools.lru_cache(maxsize=4096)
def _whole(shape: tuple[int, ...]) -> tuple[Box]:
    return (Box.whole(shape),)


@functools.lru_cache(maxsize=4096)
def _box_inside(full: tuple[int, ...], offsets: tuple[int, ...], shape: torch.Size) -> Box | None:
    box = Box.at(offsets, shape)
    return None if min(offsets, default=0) < 0 or any(map(int.__gt__, box.stops, full)) else box


def _of_slices(name: str, slices: Sequence[Slice]) -> Sharded:
    metas = {meta_of(each.tensor.dtype, each.full_shape) for each in slices}
    if len(metas) > 1:
        kinds = " and of ".join(sorted(map(str, metas)))
        raise ValueError(f"the slices of {name!r} must be of one tensor, but are of {kinds}")
    filled = [each for each in slices if with_values(name, each.tensor).numel()]
    return Sharded(metas.pop(), tuple(s.box() for s in filled), [s.tensor for s in filled])


def _of_dtensor(name: str, value: Any) -> Sharded:
    meta, mesh = meta_of(value.dtype, value.shape), value.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return Sharded(meta, (), ())
    local = value._local_tensor  # noqa: SLF001 - `to_local` goes through autograd, and is slow
    local = with_values(name, local.wait() if hasattr(local, "trigger_wait") else local)
    place = value.placements, tuple(mesh.shape), tuple(coordinate)
    try:
        boxes, cuts = placements.boxes_of(meta.shape, tuple(local.shape), *place)
    except ValueError as error:
        return Sharded(meta, (), (), f"{name!r} {error}")
    parts = [local] if len(cuts) == 1 else [local.detach()[cut] for cut in cuts]
    return Sharded(meta, boxes, parts, None, value, placed=True)


def _integers(given: object, name: str) -> tuple[int, ...]:
    if not isinstance(given, Iterable):
        raise TypeError(f"{name} must have a number for each dimension, not be {given!r}")
    return tuple(arguments.integer(each, f"each of {name}") for each in given)
