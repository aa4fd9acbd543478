"""What a rank holds or wants, as it tells the others.

A model has many names but few *kinds*: a dtype, a full shape and this rank's boxes. So a layout is
three blobs: the names, each name's number in a table of kinds, and that table. Ranks mostly share
the first two, and a blob that several have is sent and read once.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from stateless_pg._weights.boxes import Box
from stateless_pg._weights.manifest import Malformed, TensorMeta, decode_meta, pack, unpack

Blobs = tuple[bytes, ...]

_NUMBER = np.dtype("<u4")


class Kind(NamedTuple):
    meta: TensorMeta
    boxes: tuple[Box, ...]


class Names(NamedTuple):
    plain: list[str]
    #: As the sender's `state_dict()` has them, if its wrappers change any.
    wrapped: list[str]
    #: For a name whose memory is that of an earlier one, the first one's index.
    ties: dict[int, int]


class Layout(NamedTuple):
    """Equal blobs give the very same objects."""

    #: A receiver has none, and numbers the names of all the senders.
    names: Names
    numbers: np.ndarray
    #: None is first, for a name that the rank has nothing to do with.
    kinds: list[Kind | None]


def encode(kinds: Iterable[Kind | None], names: Names | None = None) -> Blobs:
    table: dict[Kind | None, int] = {None: 0}
    numbers = [table.setdefault(kind, len(table)) for kind in kinds]
    rows = [[kind.meta.kind, kind.meta.shape, kind.boxes] for kind in table if kind]
    listing = [names.plain, names.wrapped, [*names.ties.items()]] if names else [[], [], []]
    return pack(listing), np.array(numbers, _NUMBER).tobytes(), pack(rows)


def decode(by_rank: dict[int, Blobs], count: int | None = None) -> dict[int, Layout]:
    """`count` is the number of the senders' names, for the layouts of receivers."""
    readers = [functools.cache(reader) for reader in (_names, _numbers, _kinds)]
    layouts = {}
    for rank, blobs in by_rank.items():
        try:
            layout = Layout(*(read(blob) for read, blob in zip(readers, blobs, strict=True)))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise Malformed(f"rank {rank}'s layout is not understood") from error
        expected, used = len(layout.names.plain) if count is None else count, layout.numbers
        if len(used) != expected or used.max(initial=0) >= len(layout.kinds):
            raise Malformed(f"rank {rank}'s layout does not have a kind for each name")
        if count is None and not used.all():
            raise Malformed(f"rank {rank} sends a name that has no shape")
        layouts[rank] = layout
    return layouts


def classify(columns: Iterable[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """Names that are alike in every column form a class. Returns each one's, and one of each."""
    classes, firsts = np.zeros(count, np.int64), np.zeros(min(count, 1), np.int64)
    for column in {id(each): each for each in columns}.values():
        pairs = classes * (int(column.max(initial=0)) + 1) + column
        _, firsts, classes = np.unique(pairs, return_index=True, return_inverse=True)
    return classes, firsts


def _names(blob: bytes) -> Names:
    match unpack(blob):
        case [list(plain), list(wrapped), list(pairs)] if len(wrapped) in (0, len(plain)):
            ties = {int(index): int(first) for index, first in pairs}
            texts = not {*map(type, plain), *map(type, wrapped)} - {str}
            if texts and all(0 <= first < index < len(plain) for index, first in ties.items()):
                return Names(plain, wrapped, ties)
    raise ValueError("no listing")


def _numbers(blob: bytes) -> np.ndarray:
    return np.frombuffer(blob, _NUMBER)


def _kinds(blob: bytes) -> list[Kind | None]:
    kinds: list[Kind | None] = [None]
    for dtype, shape, boxes in unpack(blob):  # type: ignore[attr-defined]
        meta = decode_meta([dtype, shape])
        kinds.append(Kind(meta, tuple(_box(a, b, meta.shape) for a, b in boxes)))
    return kinds


def _box(starts: Sequence[int], stops: Sequence[int], shape: Sequence[int]) -> Box:
    for start, stop, size in zip(starts, stops, shape, strict=True):
        if not (type(start) is type(stop) is int and 0 <= start < stop <= size):
            raise ValueError("no box")
    return Box(tuple(starts), tuple(stops))
