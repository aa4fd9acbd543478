"""The data of a burst of calls, the same for every library, and the results that it must give.

Each call of a burst has buffers of its own, so that all can be checked after the clock has stopped.
"""

from __future__ import annotations

import functools
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.cases import Request
from benchmarks.libraries.base import Library

_ALIGNMENT = 128
_PERIOD = 251
#: A whole number of periods, and few enough to stay in the cache.
_TILE = _PERIOD * 128
_UNWRITTEN = 0xFF


class Arena:
    """One rank's memory, touched once so that no page fault is ever timed."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self.bytes = np.empty(0, np.uint8)

    def reserve(self, size: int) -> np.ndarray:
        if size > self.bytes.size:
            block = np.full(size + mmap.PAGESIZE, _UNWRITTEN, np.uint8)
            self.bytes = block[-block.ctypes.data % mmap.PAGESIZE :][:size]
            self._library.use(self.bytes)
        return self.bytes


class Tensors:
    def __init__(self, library: Library, arena: Arena, request: Request) -> None:
        case, in_place = request.case, request.setting.in_place
        self._library, self._case, self._calls = library, case, request.calls
        rank, ranks, size = library.rank, library.ranks, case.size
        share = size // ranks
        own = slice(rank * share, (rank + 1) * share)
        # A call's slot holds the whole buffer and, out of place, the other buffer after it.
        whole, gap = slice(0, size), -size % _ALIGNMENT
        source = target = whole
        if case.operation == "all_reduce" and not in_place:
            target = slice(size + gap, 2 * size + gap)
        elif case.operation == "all_gather":
            source = own if in_place else slice(size + gap, size + gap + share)
        elif case.operation == "reduce_scatter":
            inside = slice(0, share) if library.scatters_to_front else own
            target = inside if in_place else slice(size + gap, size + gap + share)
        end = max(source.stop, target.stop)
        slot = end + -end % _ALIGNMENT
        self._span = slice(0, slot * request.calls)
        self._slots = arena.reserve(self._span.stop)[self._span].reshape(request.calls, slot)
        self._source, self._target, self._share = source, target, share
        self._written = False

        def buffer(span: slice, call: int) -> Any:
            moved = slice(span.start + call * slot, span.stop + call * slot)
            return library.buffer(moved, case.dtype)

        calls = [
            library.call(case.operation, buffer(source, call), buffer(target, call), in_place)
            for call in range(request.calls)
        ]
        self.function: Callable[..., Any] = calls[0][0]
        self.arguments = [arguments for _, arguments in calls]

    def prepare(self) -> None:
        library, source, target = self._library, self._source, self._target
        receives_only = self._case.operation == "broadcast" and library.rank != 0
        if receives_only or not source.start <= target.start < target.stop <= source.stop:
            self._slots[:, target] = _UNWRITTEN
        if not (receives_only or (self._case.unchanged and self._written)):
            self._written = True
            for part, tile in self._tiled(source, (library.rank,)):
                part[...] = tile
        library.upload(self._span)

    def count_wrong(self, results: list[Any]) -> int:
        library, operation, share = self._library, self._case.operation, self._share
        library.download(self._span)
        everyone = tuple(range(library.ranks))
        if operation == "all_gather":
            pieces = [(slice(r * share, (r + 1) * share), (r,), 0) for r in everyone]
        elif operation == "broadcast":
            pieces = [(self._target, (0,), 0)]
        else:
            start = library.rank * share if operation == "reduce_scatter" else 0
            pieces = [(self._target, everyone, start)]
        parts = (pair for piece in pieces for pair in self._tiled(*piece))
        return sum(int(np.count_nonzero(part != tile)) for part, tile in parts)

    def _tiled(
        self, span: slice, ranks: tuple[int, ...], start: int = 0
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Pieces of `span` in all slots, each with the sum of `ranks`' values from byte `start`."""
        tile = _bits(ranks, self._case.dtype)
        tile = np.roll(tile, -(start // tile.itemsize))
        elements = self._slots[:, span].view(tile.dtype)
        for first in range(0, elements.shape[1], _TILE):
            part = elements[:, first : first + _TILE]
            yield part, tile[: part.shape[1]]


class Objects:
    """Objects of about 200 bytes. Unless it has one root, a broadcast's moves on with each call."""

    def __init__(self, library: Library, request: Request) -> None:
        case, rank, ranks = request.case, library.rank, library.ranks
        roots = [0 if case.one_root else call % ranks for call in range(request.calls)]
        self._expected: list[Any] = [None] * request.calls
        values: list[Any] = [_object(rank)] * request.calls
        if case.operation == "broadcast_obj":
            values = [_object(root) if root == rank else None for root in roots]
            self._expected = [_object(root) for root in roots]
        elif case.operation == "all_gather_obj":
            self._expected = [[_object(other) for other in range(ranks)]] * request.calls
        calls = [
            library.object_call(case.operation, *pair) for pair in zip(values, roots, strict=True)
        ]
        self.function: Callable[..., Any] = calls[0][0]
        self.arguments = [arguments for _, arguments in calls]

    def prepare(self) -> None:
        pass

    def count_wrong(self, results: list[Any]) -> int:
        return sum(got != want for got, want in zip(results, self._expected, strict=True))


def _object(rank: int) -> dict[str, Any]:
    return {"rank": rank, "name": f"worker-{rank}", "shape": [4096, 11008], "note": "x" * 140}


@functools.cache
def _bits(ranks: tuple[int, ...], dtype: str) -> np.ndarray:
    """Small whole numbers, whose sums over 16 ranks are exact in every dtype and in any order."""
    place = np.arange(_TILE) % _PERIOD
    values = sum((place * 3 + rank) % 13 + 1 for rank in ranks).astype(np.float32)
    if dtype == "float16":
        return values.astype(np.float16).view(np.uint16)
    bits = values.view(np.uint32)
    return (bits >> 16).astype(np.uint16) if dtype == "bfloat16" else bits
