"""Boxes: the rectangular parts of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    starts: tuple[int, ...]
    stops: tuple[int, ...]

    @classmethod
    def at(cls, offsets: Sequence[int], sizes: Sequence[int]) -> Box:
        return cls(tuple(offsets), tuple(map(int.__add__, offsets, sizes)))

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    def numel(self) -> int:
        return math.prod(map(int.__sub__, self.stops, self.starts))

    def common(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.starts, other.starts))
        stops = tuple(map(min, self.stops, other.stops))
        return Box(starts, stops) if all(map(int.__lt__, starts, stops)) else None

    def along(self, dim: int, start: int, stop: int) -> Box:
        starts, stops = list(self.starts), list(self.stops)
        starts[dim], stops[dim] = start, stop
        return Box(tuple(starts), tuple(stops))

    def within(self, outer: Box) -> tuple[slice, ...]:
        """What cuts it out of a tensor that is `outer`."""
        ends = zip(self.starts, self.stops, outer.starts, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in ends)

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.starts, self.stops, strict=True))}]"


def find_overlap(boxes: Sequence[Box]) -> tuple[int, int] | None:
    """The places of two that share an element."""
    starts, stops = (np.array(ends, dtype=np.int64) for ends in zip(*boxes, strict=True))
    for index in range(1, len(boxes)):
        meets = ((starts[:index] < stops[index]) & (starts[index] < stops[:index])).all(axis=1)
        if meets.any():
            return int(meets.argmax()), index
    return None


def find_gap(wanted: Box, held: Iterable[Box]) -> Box:
    """A part of `wanted` that none of `held` has. There must be one."""
    left = [wanted]
    for box in held:
        left = [part for each in left for part in _without(each, box)]
    return left[0]


def _without(box: Box, other: Box) -> list[Box]:
    if not (common := box.common(other)):
        return [box]
    rest = []
    for dim, (start, stop) in enumerate(zip(common.starts, common.stops, strict=True)):
        rest += [box.along(dim, box.starts[dim], start), box.along(dim, stop, box.stops[dim])]
        box = box.along(dim, start, stop)
    return [part for part in rest if part.numel()]
