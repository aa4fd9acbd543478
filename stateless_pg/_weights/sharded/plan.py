"""One rank's part in a push. It is worked out for each class of tensors, and not for each name."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import NamedTuple

import numpy as np
import torch

from stateless_pg._weights.boxes import Box, find_gap
from stateless_pg._weights.sharded.catalogue import Catalogue, Stock
from stateless_pg._weights.sharded.layouts import Kind, Layout, classify

#: Replicas send a slab each of a box this large. They take turns with smaller ones.
_SHARED_FROM_BYTES = 4 << 20


class Move(NamedTuple):
    """One box between this rank and a peer. Both ends list a name's moves in one order."""

    #: By whose turn it is among the replicas. None where a sender has another's turn.
    peers: tuple[int | None, ...]
    #: Which of this rank's parts of the tensor, and what cuts the box out, unless it is all of it.
    part: int
    cut: tuple[slice, ...] | None
    #: As it travels.
    dtype: torch.dtype


class Plan:
    def __init__(
        self,
        catalogue: Catalogue,
        wants: dict[int, Layout],
        rank: int,
        near: Set[tuple[int, int]] = frozenset(),
    ) -> None:
        """`near` has the pairs of a sender and a receiver that share a GPU."""
        self.catalogue, self._rank, self._near = catalogue, rank, near
        columns = {id(each.numbers): each.numbers for each in wants.values()}.values()
        count = len(catalogue.classes)
        classes, firsts = classify([catalogue.classes, *columns], count)
        self._classes: list[int] = classes.tolist()
        #: The first name of each class of which this rank wants a box that nobody has, and the box.
        self.gaps: dict[int, Box] = {}
        self._moves = [self._plan_class(index, wants) for index in firsts.tolist()]
        taken = np.zeros(count, bool)
        for column in columns:
            taken |= column != 0
        #: The names that no receiver has a place for.
        self.untaken: list[int] = np.flatnonzero(~taken).tolist()

    def moves(self, index: int) -> Iterator[tuple[int, Move]]:
        """Each with its peer."""
        turn = self.catalogue.turns[index]
        for move in self._moves[self._classes[index]]:
            if (peer := move.peers[turn % len(move.peers)]) is not None:
                yield peer, move

    def _plan_class(self, index: int, wants: dict[int, Layout]) -> list[Move]:
        stock, rank = self.catalogue.stocks[self.catalogue.classes[index]], self._rank
        if rank in wants:
            kind = wants[rank].kinds[wants[rank].numbers[index]]
            return self._receiving(index, stock, kind) if kind else []
        own = {box: holders for box, holders in stock.holders.items() if rank in holders}
        moves = []
        for receiver, layout in wants.items() if own else ():
            if kind := layout.kinds[layout.numbers[index]]:
                dtype = _narrower(stock.meta.dtype, kind.meta.dtype)
                for wanted in kind.boxes:
                    for box, held, senders in self._routes(own, wanted, receiver, stock):
                        if rank in senders:
                            peers = tuple(receiver if each == rank else None for each in senders)
                            moves.append(Move(peers, own[held][rank], _cut(box, held), dtype))
        return moves

    def _receiving(self, index: int, stock: Stock, kind: Kind) -> list[Move]:
        moves, dtype = [], _narrower(stock.meta.dtype, kind.meta.dtype)
        for part, wanted in enumerate(kind.boxes):
            routes = list(self._routes(stock.holders, wanted, self._rank, stock))
            if sum(box.numel() for box, _, _ in routes) < wanted.numel():
                self.gaps.setdefault(index, find_gap(wanted, stock.holders))
            moves += [Move(senders, part, _cut(box, wanted), dtype) for box, _, senders in routes]
        return moves

    def _routes(
        self, holders: dict[Box, dict[int, int]], wanted: Box, receiver: int, stock: Stock
    ) -> Iterator[tuple[Box, Box, tuple[int, ...]]]:
        """The pieces of `wanted`, each with the box that it is in and the ranks that may send it.

        Apart from a replica on its own GPU, the choice does not depend on the receiver. So where
        replicas differ, as running statistics do, all receivers still get the same values.
        """
        for held, replicas in holders.items():
            if not (common := held.common(wanted)):
                continue
            senders = tuple(replicas)
            if self._near:
                senders = tuple(r for r in senders if (r, receiver) in self._near) or senders
            if len(senders) == 1 or held.numel() * stock.meta.dtype.itemsize < _SHARED_FROM_BYTES:
                yield common, held, senders
                continue
            dim = next(d for d, start in enumerate(held.starts) if held.stops[d] - start > 1)
            start, size, count = held.starts[dim], held.stops[dim] - held.starts[dim], len(senders)
            for number, sender in enumerate(senders):
                ends = start + size * number // count, start + size * (number + 1) // count
                if slab := held.along(dim, *ends).common(common):
                    yield slab, held, (sender,)


def _narrower(sent: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    return wanted if wanted.itemsize < sent.itemsize else sent


def _cut(box: Box, outer: Box) -> tuple[slice, ...] | None:
    return None if box == outer else box.within(outer)
