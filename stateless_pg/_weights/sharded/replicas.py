"""Finds shards that are sent as plain tensors, and so would pass for replicas of a whole.

Only some elements of some matrices are compared. Vectors may rightly differ between replicas, as
running statistics do, and a model whose vectors are cut has its matrices cut too.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from stateless_pg._core import tensors
from stateless_pg._weights import copying
from stateless_pg._weights.manifest import pack, unpack
from stateless_pg._weights.sharded.catalogue import Catalogue
from stateless_pg._weights.sharded.push import Push
from stateless_pg._weights.shards import Value

#: Of each class of tensors.
_MOST_TENSORS = 16


def compare(push: Push, catalogue: Catalogue, held: Mapping[str, Value]) -> None:
    """Every rank calls it, and all raise if two senders' samples differ."""
    names = catalogue.manifest.names
    suspects = [
        number
        for number, (meta, holders) in enumerate(catalogue.stocks)
        if len(meta.shape) > 1 and len(holders) == 1 and len(next(iter(holders.values()))) > 1
    ]
    if not suspects:
        return
    own = []
    for number in suspects if held else ():
        for index in (catalogue.classes == number).nonzero()[0][:_MOST_TENSORS].tolist():
            if isinstance(value := held.get(names[index]), Tensor):
                own.append((index, _sample(value)))
    seen: dict[int, tuple[int, int]] = {}
    for rank, samples in enumerate(push.rounds.share(pack(own))):
        for index, sample in unpack(samples):  # type: ignore[attr-defined]
            first, usual = seen.setdefault(index, (rank, sample))
            if sample != usual:
                push.disagree(
                    f"ranks {first} and {rank} both send all of {names[index]!r}, but their values "
                    "differ; send a shard as a DTensor or a Slice, and anything else that differs "
                    "from one rank alone",
                    (first, rank),
                )


def _sample(tensor: Tensor) -> int:
    """Of a grid that is spread over its first and last dimensions."""
    rows, columns = (slice(None, None, -(-tensor.shape[dim] // 8)) for dim in (0, -1))
    grid = tensor.detach()[rows, ..., columns]
    while grid.dim() > 2:
        grid = grid[:, 0]
    values = torch.empty(grid.shape, dtype=grid.dtype, device="cpu")
    tensors.copy(values, grid)
    return zlib.crc32(copying.as_bytes(values).numpy().data)
