"""Which boxes of a `DTensor` a rank holds.

torch's own function reports one box even for a strided placement, which may hold several. So the
placements are applied here, to runs of indices.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from stateless_pg._weights.boxes import Box

Runs = list[range]

#: Whether torch is known to make an uneven strided cut as `_apply` does. 2.8 makes its chunks all
#: at once, which gives other rows, at times in the same shape.
NESTS_CHUNKS = torch.__version__ >= "2.13"


class _Cut(NamedTuple):
    """One dimension of the mesh, along a dimension of the tensor."""

    ranks: int
    position: int
    #: A strided placement first makes this many chunks, and takes its share of each.
    chunks: int


@functools.lru_cache(maxsize=4096)
def boxes_of(
    shape: tuple[int, ...],
    local_shape: tuple[int, ...],
    placements: tuple[Any, ...],
    mesh_shape: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> tuple[tuple[Box, ...], list[tuple[slice, ...]]]:
    """The boxes, and what cuts each out of the local tensor. A ValueError completes its name."""
    cuts: list[list[_Cut]] = [[] for _ in shape]
    for placement, ranks, position in zip(placements, mesh_shape, coordinate, strict=True):
        kind = type(placement).__name__
        if kind in ("Shard", "_StridedShard"):
            cuts[placement.dim].append(_Cut(ranks, position, getattr(placement, "split_factor", 1)))
        elif kind != "Replicate":
            raise ValueError(
                f"is placed as {placement!r}, so its box {Box.whole(shape)} has no values of its "
                "own on this rank; redistribute it to Shard or Replicate"
            )
    if 0 in local_shape:  # FSDP2 does not keep an empty shard's other sizes
        return (), []
    by_dim = [_runs(*each) for each in zip(shape, local_shape, cuts, strict=False)]
    if len(shape) != len(local_shape) or None in by_dim:
        raise ValueError(
            f"has the local shape {list(local_shape)}, from which {list(placements)} do not tell "
            f"its place in {list(shape)}; describe it with Slices"
        )
    boxes, slices = [], []
    for chosen in itertools.product(*(_placed(runs or []) for runs in by_dim)):
        boxes.append(Box.at([run.start for run, _ in chosen], [len(run) for run, _ in chosen]))
        slices.append(tuple(slice(at, at + len(run)) for run, at in chosen))
    return tuple(boxes), slices


def _runs(size: int, local_size: int, cuts: Sequence[_Cut]) -> Runs | None:
    readings = [_apply(size, cuts)]
    # FSDP2 over tensor parallelism means "the later cuts came first". Where the shards are uneven,
    # that is not always what the placements give in order, and only the shape can tell which it is.
    for at, cut in enumerate(cuts):
        if cut.chunks > 1 and cut.chunks == math.prod(later.ranks for later in cuts[at + 1 :]):
            readings.append(_apply(size, [*cuts[:at], *cuts[at + 1 :], cut._replace(chunks=1)]))
        elif cut.chunks > 1 and not NESTS_CHUNKS:
            length = sum(map(len, _apply(size, cuts[:at])))
            if length % (cut.chunks * cut.ranks):
                return None
    fitting = [runs for runs in readings if sum(map(len, runs)) == local_size]
    return fitting[0] if fitting and all(runs == fitting[0] for runs in fitting) else None


def _apply(size: int, cuts: Sequence[_Cut]) -> Runs:
    runs = [range(size)] if size else []
    for cut in cuts:
        chunks = (_chunk(runs, cut.chunks, number) for number in range(cut.chunks))
        runs = _joined([run for each in chunks for run in _chunk(each, cut.ranks, cut.position)])
    return runs


def _chunk(runs: Runs, count: int, number: int) -> Runs:
    """As `torch.chunk` has it: sizes are rounded up, and the last chunks may be empty."""
    size = -(-sum(map(len, runs)) // count)
    start, stop = size * number, size * (number + 1)
    taken = (run[max(start - at, 0) : max(stop - at, 0)] for run, at in _placed(runs))
    return [run for run in taken if run]


def _placed(runs: Runs) -> list[tuple[range, int]]:
    """Each with how many indices come before it."""
    return list(zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False))


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for run in runs:
        if joined and joined[-1].stop == run.start:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined
