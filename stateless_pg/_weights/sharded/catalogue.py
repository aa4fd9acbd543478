"""All that the senders hold, which every rank works out alike from their layouts."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from stateless_pg._weights.boxes import Box, find_overlap
from stateless_pg._weights.manifest import Manifest, TensorMeta
from stateless_pg._weights.sharded.layouts import Kind, Layout, classify


class Conflict(Exception):
    """The senders contradict each other."""

    def __init__(self, text: str, *ranks: int) -> None:
        super().__init__(text)
        self.ranks = sorted(set(ranks))


class Stock(NamedTuple):
    """Who holds what of any tensor of one class. The boxes do not overlap."""

    meta: TensorMeta
    #: For each box, its replicas: a rank, and which of that rank's parts it is.
    holders: dict[Box, dict[int, int]]


class Catalogue:
    """Names are in the lowest sender's order, and then those that each next one adds."""

    def __init__(self, layouts: dict[int, Layout]) -> None:
        self._layouts = layouts
        listings = {id(layout.names): layout.names for layout in layouts.values()}
        names = list(dict.fromkeys(itertools.chain(*(each.plain for each in listings.values()))))
        self.index = dict(zip(names, itertools.count()))
        self._places = {
            key: np.fromiter(map(self.index.__getitem__, each.plain), np.int64, len(each.plain))
            for key, each in listings.items()
        }
        shared: dict[tuple[int, int], np.ndarray] = {}
        #: By sender, the number of each name's kind.
        self._columns = {}
        for rank, layout in layouts.items():
            if (key := (id(layout.names), id(layout.numbers))) not in shared:
                shared[key] = np.zeros(len(names), layout.numbers.dtype)
                shared[key][self._places[id(layout.names)]] = layout.numbers
            self._columns[rank] = shared[key]
        self.classes, firsts = classify(shared.values(), len(names))
        self.stocks = [self._stock(names[index], index) for index in firsts.tolist()]
        classes: list[int] = self.classes.tolist()
        counters = [itertools.count(number) for number in range(len(firsts))]
        #: For each name, whose turn it is among replicas. Tensors of a size take turns evenly.
        self.turns = [next(counters[number]) for number in classes]
        metas = [self.stocks[number].meta for number in classes]
        self.manifest = Manifest(names, metas, self._ties(), self._wrapped(names))

    def _kind(self, rank: int, index: int) -> Kind | None:
        kind: Kind | None = self._layouts[rank].kinds[self._columns[rank][index]]
        return kind

    def _stock(self, name: str, index: int) -> Stock:
        kinds = [(rank, kind) for rank in self._layouts if (kind := self._kind(rank, index))]
        first, (meta, _) = kinds[0]
        holders: defaultdict[Box, dict[int, int]] = defaultdict(dict)
        # Each rank's extra state is its own, and may differ even in size.
        for rank, kind in kinds[:1] if meta.encoded else kinds:
            if kind.meta != meta:
                raise Conflict(
                    f"{name!r} is {meta} on rank {first} but {kind.meta} on rank {rank}; "
                    "send a shard as a DTensor or a Slice",
                    *(first, rank),
                )
            for part, box in enumerate(kind.boxes):
                holders[box].setdefault(rank, part)
        boxes = list(holders)
        if len(boxes) > 1 and (pair := find_overlap(boxes)):
            one, other = (boxes[at] for at in pair)
            ranks = min(holders[one]), min(holders[other])
            raise Conflict(
                f"of {name!r}, rank {ranks[0]}'s box {one} and rank {ranks[1]}'s {other} overlap "
                f"in {one.common(other)}, but are not replicas",
                *ranks,
            )
        return Stock(meta, dict(holders))

    def _ties(self) -> dict[int, int]:
        """Two names are tied if they are so on every sender that holds a part of either."""
        by_rank = {}
        for rank, layout in self._layouts.items():
            places = self._places[id(layout.names)]
            by_rank[rank] = {int(places[a]): int(places[b]) for a, b in layout.names.ties.items()}
        ties = {}
        for index, first in sorted({pair for each in by_rank.values() for pair in each.items()}):
            if first < index and self.classes[first] == self.classes[index] and first not in ties:
                holders = self.stocks[self.classes[index]].holders.values()
                if all(by_rank[rank].get(index) == first for each in holders for rank in each):
                    ties[index] = first
        return ties

    def _wrapped(self, names: list[str]) -> list[str]:
        spelt: dict[str, str] = {}
        for each in {id(one.names): one.names for one in self._layouts.values()}.values():
            spelt.update(zip(each.plain, each.wrapped, strict=False))
        return [spelt.get(name, name) for name in names] if spelt else []
