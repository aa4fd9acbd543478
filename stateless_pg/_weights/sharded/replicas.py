"""Finds shards that would pass for replicas: plain tensors, or `Slice`s with wrong offsets.

Only some elements of some matrices are compared. Vectors may rightly differ between replicas, as
running statistics do, and a model whose vectors are cut has its matrices cut too.
"""

from __future__ import annotations

import zlib
from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor

from stateless_pg._core import tensors
from stateless_pg._weights import copying
from stateless_pg._weights.boxes import Box
from stateless_pg._weights.manifest import pack, unpack
from stateless_pg._weights.sharded.catalogue import Catalogue, Stock
from stateless_pg._weights.sharded.push import Push
from stateless_pg._weights.shards import Value, as_sharded

#: Of each class of tensors.
_MOST_TENSORS = 16


def compare(push: Push, catalogue: Catalogue, held: Mapping[str, Value]) -> None:
    """Every rank calls it, and all raise if two senders' samples differ.

    `held` includes a lazy source's late names, which another sender gave in an earlier instalment.
    """
    suspects = [_suspects(push, stock) for stock in catalogue.stocks]
    if not (any(suspects) or push.samples):
        return
    own: list[tuple[str, str, int]] = []
    for number, boxes in enumerate(suspects) if held else ():
        indices = (catalogue.classes == number).nonzero()[0][:_MOST_TENSORS] if boxes else ()
        for name in map(catalogue.manifest.names.__getitem__, indices):
            own += _samples(name, held[name], boxes) if name in held else ()
    for name in () if push.listed else held:
        own += () if name in catalogue.index else _samples(name, held[name], None)
    for rank, samples in enumerate(push.rounds.share(pack(own) if own else b"")):
        for name, box, sample in unpack(samples) if samples else ():  # type: ignore[attr-defined]
            first, usual = push.samples.setdefault((name, box), (rank, sample))
            if sample != usual:
                push.disagree(
                    f"ranks {first} and {rank} both send {box} of {name!r}, but their values "
                    "differ; send a shard as a DTensor or a Slice with its own offsets, and "
                    "anything else that differs from one rank alone",
                    sorted({first, rank}),
                )


def _suspects(push: Push, stock: Stock) -> set[Box]:
    """The boxes that have replicas, or may yet have from a lazy source."""
    if len(stock.meta.shape) < 2:
        return set()
    absent = not push.listed and set(push.rounds.senders).difference(*stock.holders.values())
    return {box for box, replicas in stock.holders.items() if absent or len(replicas) > 1}


def _samples(
    name: str, value: Value, boxes: Container[Box] | None
) -> Iterator[tuple[str, str, int]]:
    own = as_sharded(value)
    for box, part in zip(own.boxes, own.parts, strict=True):
        if not own.placed and part.dim() > 1 and (boxes is None or box in boxes):
            yield name, "all" if part.shape == own.shape else f"the box {box}", _sample(part)


def _sample(tensor: Tensor) -> int:
    """Of a grid that is spread over its first and last dimensions."""
    rows, columns = (slice(None, None, -(-tensor.shape[dim] // 8)) for dim in (0, -1))
    grid = tensor.detach()[rows, ..., columns]
    while grid.dim() > 2:
        grid = grid[:, 0]
    values = torch.empty(grid.shape, dtype=grid.dtype, device="cpu")
    tensors.copy(values, grid)
    return zlib.crc32(copying.as_bytes(values).numpy().data)
