"""The collectives' data where some ranks share a host: leaders use Gloo, and pass on in memory.

What it leaves to its base class is reducing a large tensor where `Chain` cannot.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from stateless_pg._comm.backends.gloo.algorithms import Algorithms
from stateless_pg._comm.backends.gloo.arithmetic import Arithmetic
from stateless_pg._comm.backends.gloo.broadcast import Broadcast
from stateless_pg._comm.backends.gloo.buffers import Scratch, copy, pieces
from stateless_pg._comm.backends.gloo.chain import Chain, Piece
from stateless_pg._comm.backends.gloo.channel import DIRECT_BYTES, Channel
from stateless_pg._comm.backends.gloo.hosts import Hosts
from stateless_pg._comm.backends.gloo.neighbours import Neighbours
from stateless_pg._comm.plan.steps import Step

#: Short enough to be in the cache still when it is passed on.
PIECE_BYTES = 1 << 20


class ByHosts(Algorithms):
    def __init__(
        self, channel: Channel, hosts: Hosts, neighbours: Neighbours, arithmetic: Arithmetic
    ) -> None:
        super().__init__(channel, hosts.rank, hosts.world_size, arithmetic)
        self._hosts, self._neighbours = hosts, neighbours
        self._chain = Chain(channel, hosts, neighbours, arithmetic)
        self._scratch = Scratch()

    def is_large(self, step: Step) -> bool:
        """It also covers every step in which a rank other than a leader uses Gloo."""
        shares = self._size if step.name == "reduce_scatter" else 1
        return step.nbytes * shares * self._size > DIRECT_BYTES

    def _broadcast_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        hosts, root = self._hosts, step.peer
        first = hosts.leader_of[root]
        takers = [leader for leader in hosts.leaders if leader != first]
        onward = Broadcast(self._channel, first, takers, target.numel())
        parts = pieces(target, PIECE_BYTES)
        if hosts.leader != first:
            for piece in onward.arrivals(self._rank, parts) if hosts.leads else parts:
                self._neighbours.broadcast(piece, piece, hosts.leader)
            return
        if self._rank == root:
            copy(target, source)
        for piece in parts:
            if self._rank == first == root:
                onward.offer(piece)
            self._neighbours.broadcast(piece, piece, root)
            if self._rank == first != root:
                onward.offer(piece)

    def _all_gather_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        rows = target.view(self._size, -1)
        if self.is_large(step):
            for piece in self._pieces(source.numel()):
                self._spread(source[piece], rows[:, piece].unbind())
        else:
            for row, given in zip(rows.unbind(), self._pool(source), strict=True):
                copy(row, given)

    def _all_reduce_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        if not self.is_large(step):
            self._combine(step, self._pool(source), target)
        elif self._chain.can_reduce(step.wire_type):
            self._chain.run(step.wire_type, self._cut(source, target, None))
        else:
            super()._all_reduce_step(step, source, target)

    def _reduce_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        if not self.is_large(step):
            inputs = self._pool(source)
            if self._rank == step.peer:
                self._combine(step, inputs, target)
        elif self._chain.can_reduce(step.wire_type):
            self._chain.run(step.wire_type, self._cut(source, target, step.peer))
        else:
            super()._reduce_step(step, source, target)

    def _reduce_scatter_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        size = target.numel()
        if not self.is_large(step):
            own = slice(self._rank * size, (self._rank + 1) * size)
            self._combine(step, [given[own] for given in self._pool(source)], target)
        elif self._chain.can_reduce(step.wire_type):
            cuts = (self._cut(row, target, root) for root, row in enumerate(pieces(source, size)))
            self._chain.run(step.wire_type, [piece for cut in cuts for piece in cut])
        else:
            super()._reduce_scatter_step(step, source, target)

    def _spread(self, own: Tensor, rooms: Sequence[Tensor]) -> None:
        hosts, channel = self._hosts, self._channel
        far = [rank for rank in range(self._size) if hosts.leader_of[rank] != hosts.leader]
        if hosts.leads:
            channel.post([], [(hosts.leader_of[rank], rooms[rank]) for rank in far])
        for rank in hosts.own:
            self._neighbours.broadcast(own, rooms[rank], rank)
            if hosts.leads:
                channel.post([(leader, rooms[rank]) for leader in hosts.other_leaders], [])
        for rank in far:
            if hosts.leads:
                channel.take(hosts.leader_of[rank])
            self._neighbours.broadcast(rooms[rank], rooms[rank], hosts.leader)

    def _pool(self, own: Tensor) -> list[Tensor]:
        """Every rank's small input, in rank order, for one message between each two hosts."""
        hosts, size = self._hosts, own.numel()
        pool = self._scratch.get("pool", size * self._size)
        lengths = [size * len(ranks) for ranks in hosts.members]
        blocks = dict(zip(hosts.leaders, pool.split_with_sizes(lengths), strict=True))
        ours = blocks.pop(hosts.leader)
        self._neighbours.all_gather(own, ours)
        if hosts.leads:
            self._channel.swap([(leader, ours) for leader in blocks], blocks.items())
        self._neighbours.broadcast(pool, pool, hosts.leader)
        order = (rank for ranks in hosts.members for rank in ranks)
        rows = dict(zip(order, pool.view(self._size, size).unbind(), strict=True))
        return [rows[rank] for rank in range(self._size)]

    def _cut(self, source: Tensor, target: Tensor, root: int | None) -> list[Piece]:
        sources = pieces(source, PIECE_BYTES)
        if root not in (None, self._rank):
            return [Piece(given, None, root) for given in sources]
        return [
            Piece(*pair, root) for pair in zip(sources, pieces(target, PIECE_BYTES), strict=True)
        ]
