"""Times one rank's planning of a push among many, in one process.

The rank runs the library's own code, from its mapping of `Slice`s to the point where data would
move. The other ranks exist only as the encoded layouts that they would send it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stateless_pg._weights import inventory, shards
from stateless_pg._weights.boxes import Box
from stateless_pg._weights.manifest import meta_of
from stateless_pg._weights.sharded import layouts, push
from stateless_pg._weights.sharded.catalogue import Catalogue
from stateless_pg._weights.sharded.filling import ShardTarget
from stateless_pg._weights.sharded.layouts import Blobs, Kind, Names
from stateless_pg._weights.sharded.plan import Plan
from stateless_pg._weights.sharded.sending import ShardSender
from stateless_pg.weights import Slice

MOST_SECONDS = 5.0
ENGINES = TENSOR_PARALLEL, EXPERT_PARALLEL = "tensor-parallel experts", "expert-parallel"
DTYPE, EXPERTS, REPLICA_RANKS = torch.bfloat16, 256, 8
#: A layer of a mixture of experts: each tensor's shape, and the dimension that an engine cuts.
LAYER = {"q": ((512, 128), 0), "k": ((64, 128), 0), "v": ((64, 128), 0), "o": ((128, 512), 1)}
LAYER |= {"norm": ((128,), None), "router": ((EXPERTS, 128), None)}
LAYER |= {
    f"experts.{expert}.{name}": entry
    for expert in range(EXPERTS)
    for name, entry in {
        "gate": ((64, 128), 0),
        "up": ((64, 128), 0),
        "down": ((128, 64), 1),
    }.items()
}


def share_of(shape: tuple[int, ...], dim: int | None, rank: int, ranks: int) -> Kind:
    box = Box.whole(shape)
    if dim is not None:
        box = box.along(dim, shape[dim] * rank // ranks, shape[dim] * (rank + 1) // ranks)
    return Kind(meta_of(DTYPE, shape), (box,))


def trainers_layer(rank: int, ranks: int) -> list[Kind | None]:
    return [share_of(shape, 0, rank, ranks) for shape, _ in LAYER.values()]


def engines_layer(engine: str, rank: int, ranks: int) -> list[Kind | None]:
    kinds, width = [], min(ranks, REPLICA_RANKS)
    for name, (shape, dim) in LAYER.items():
        if engine == EXPERT_PARALLEL and name.startswith("experts."):
            own = int(name.split(".")[1]) % ranks == rank
            kinds.append(share_of(shape, None, 0, 1) if own else None)
        else:
            kinds.append(share_of(shape, dim, rank % width, width))
    return kinds


def encoded(layer: list[Kind | None], count: int, listing: bytes | None = None) -> Blobs:
    """As `layouts.encode` gives for `count` tensors, but sooner, since the layers are alike."""
    layer = layer[:count]
    no_names, numbers, table = layouts.encode(layer)
    repeated = (numbers * math.ceil(count / len(layer)))[: len(numbers) // len(layer) * count]
    return listing or no_names, repeated, table


def slices(names: list[str], layer: list[Kind | None]) -> dict[str, Slice]:
    held = {}
    for index, name in enumerate(names):
        if kind := layer[index % len(layer)]:
            starts, stops = kind.boxes[0]
            part = torch.empty([b - a for a, b in zip(starts, stops, strict=True)], dtype=DTYPE)
            held[name] = Slice(part, kind.meta.shape, starts)
    return held


class Alone:
    """Stands for the communicator and for its rounds, in which every other rank agrees."""

    backend, call, src, wanted = "shm", "planning", 0, 0

    def __init__(self, rank: int, senders: dict[int, Blobs], receivers: dict[int, Blobs]) -> None:
        self.comm, self.rank, self.world_size = self, rank, len(senders) + len(receivers)
        self.senders, self.on_close = list(senders), []
        self.layouts = senders, receivers
        self.digests = [
            [b"".join(map(push._digest, side.get(each, ()))) for each in range(self.world_size)]
            for side in self.layouts
        ]

    def share(self, text: bytes) -> list[bytes]:
        return [text] * self.world_size

    def round(self, tensors: int = 0) -> None:
        self.wanted = tensors

    def refuse(self, why: str) -> None:
        raise RuntimeError(why)

    def close(self) -> None:
        self.on_close.clear()


class DryPush(push.Push):
    """It moves nothing, and adds up the time that the catalogue and the plan take."""

    seconds = 0.0

    def catalogue(self, held: Blobs = ()) -> Catalogue | None:
        return self._timed(0, super().catalogue, held)

    def plan(self, catalogue: Catalogue, wanted: Blobs = ()) -> Plan:
        self.last_plan = self._timed(1, super().plan, catalogue, wanted)
        return self.last_plan

    def batches(self, plan: Plan) -> Iterator[range]:
        return iter(())

    def _timed(self, side: int, step: Callable[..., Any], *given: Any) -> Any:
        self._side, began = side, time.perf_counter()
        result = step(*given)
        self.seconds += time.perf_counter() - began
        return result

    def _digests(self, own: Blobs) -> tuple[bytes, ...]:
        digests = self.rounds.digests[self._side]
        if b"".join(map(push._digest, own)) != digests[self.rounds.rank]:
            raise RuntimeError("this rank's layout is not the one that was made up for it")
        return tuple(digests)

    def _fetch(self, own: Blobs, digests: Any) -> dict[int, Blobs]:
        return self.rounds.layouts[self._side]


def prepare(rounds: Alone, held: dict[str, Slice]) -> tuple[dict[str, float], Plan]:
    began = time.perf_counter()
    dry = DryPush(rounds, push.Introduction(bucket_bytes=32 << 20), None, False)
    if rounds.rank in rounds.senders:
        ShardSender(dry).send_listed({n: shards.describe(n, v) for n, v in held.items()}, [])
    else:
        ShardTarget(inventory.of(held), strict=True, cast=False).receive(dry)
    return {"plan": dry.seconds, "all": time.perf_counter() - began}, dry.last_plan


def check(plan: Plan, held: dict[str, Slice], copies: Callable[[str], int]) -> None:
    """Of some names: this rank's moves add up to `copies` times what it holds."""
    for name in list(held)[:: len(held) // 100 + 1]:
        part, moves = held[name].tensor, plan.moves(plan.catalogue.index[name])
        moved = sum(part[move.cut or ...].numel() for _, move in moves)
        if moved != copies(name) * part.numel():
            raise RuntimeError(f"the plan moves {moved} elements of {name!r}")


def figures(engine: str, count: int, side: int) -> dict[str, Any]:
    layers = range(math.ceil(count / len(LAYER)))
    names = [f"model.layers.{layer}.{name}.weight" for layer in layers for name in LAYER][:count]
    listing = layouts.encode([], Names(names, [], {}))[0]
    layer_of = [trainers_layer(rank, side) for rank in range(side)]
    layer_of += [engines_layer(engine, rank, side) for rank in range(side)]
    senders = {rank: encoded(layer_of[rank], count, listing) for rank in range(side)}
    receivers = {rank: encoded(layer_of[rank], count) for rank in range(side, 2 * side)}

    def takers(name: str) -> int:
        _, dim = LAYER[name.split(".", 3)[3].removesuffix(".weight")]
        if engine == EXPERT_PARALLEL and ".experts." in name:
            return 1
        return side if dim is None else side // min(side, REPLICA_RANKS)

    found = []
    for role, rank, copies in (("sender", 0, takers), ("receiver", side, lambda name: 1)):
        rounds, held = Alone(rank, senders, receivers), slices(names, layer_of[rank])
        (first, plan), (again, _) = prepare(rounds, held), prepare(rounds, held)
        check(plan, held, copies)
        found.append({"role": role, "names": len(held), "first": first, "again": again})
    about = {"section": "planning", "engine": engine, "tensors": count}
    return about | {"senders": side, "receivers": side, "ranks": found}
