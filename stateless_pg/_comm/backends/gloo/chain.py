"""A reduction that passes through the hosts in rank order, and so has the bits of one host's.

Each host adds its ranks' inputs to the running total that it gets from the host before, and the
last one's result goes back the same way. So a link carries one tensor in each direction, however
many ranks a host has. Pieces follow one another, to keep all the links busy at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from stateless_pg._comm.backends.gloo.arithmetic import Arithmetic
from stateless_pg._comm.backends.gloo.buffers import Scratch
from stateless_pg._comm.backends.gloo.channel import NOTHING, Channel
from stateless_pg._comm.backends.gloo.hosts import Hosts
from stateless_pg._comm.backends.gloo.neighbours import Neighbours
from stateless_pg._comm.plan.dtypes import WireType
from stateless_pg._nccl.abi import DataType, RedOp

#: How many running totals a leader asks for before it needs them.
_AHEAD = 2


class Piece(NamedTuple):
    source: Tensor
    #: None on a rank that does not get the result.
    target: Tensor | None
    #: The one rank that gets it, or None for all.
    root: int | None


class Chain:
    def __init__(
        self, channel: Channel, hosts: Hosts, neighbours: Neighbours, arithmetic: Arithmetic
    ) -> None:
        self._channel, self._hosts = channel, hosts
        self._neighbours, self._arithmetic = neighbours, arithmetic
        self._scratch = Scratch()
        line = [None, *hosts.leaders, None] if hosts.leads else [None] * (len(hosts.leaders) + 2)
        #: The leaders on either side, for a leader.
        self._before, self._after = line[hosts.index], line[hosts.index + 2]
        #: How many more pieces go forward here before the first one's result is waited for.
        self._lag = 2 * (len(hosts.leaders) - 1 - hosts.index)
        # A buffer is free once its message has arrived. A total has when its result comes back. A
        # result has when the host before, which lags two more, sends the third total after that.
        self._slots = self._lag + 4

    def can_reduce(self, wire_type: WireType) -> bool:
        """A mean of integers has a last step that only a reduction of all inputs can make."""
        whole_mean = wire_type.op == RedOp.Avg and wire_type.datatype < DataType.Float16
        return self._hosts.in_order and not whole_mean

    def run(self, wire_type: WireType, pieces: Sequence[Piece]) -> None:
        form, rooms = _form_of(wire_type, self._hosts.world_size), []
        totals = [self._ask_for(form, pieces, index) for index in range(_AHEAD)]
        for index in range(len(pieces) + self._lag):
            if index < len(pieces):
                rooms.append(self._forward(form, pieces[index], index % self._slots, totals[index]))
                totals.append(self._ask_for(form, pieces, index + _AHEAD))
            if index >= self._lag:
                self._back(pieces[index - self._lag], rooms[index - self._lag])

    def _ask_for(self, form: _Form, pieces: Sequence[Piece], index: int) -> Tensor:
        if self._before is None or index >= len(pieces):
            return NOTHING
        room = self._scratch.get(("in", index % _AHEAD), pieces[index].source.numel() * form.growth)
        self._channel.post([], [(self._before, room)])
        return room

    def _forward(self, form: _Form, piece: Piece, slot: int, total: Tensor) -> Tensor:
        """Returns where a leader has, or will have, the result. It is empty if none is needed."""
        own, size = piece.source, piece.source.numel()
        count, scratch = size // form.item_bytes, self._scratch
        how = count, form.total_type, form.op
        if form.growth > 1 or form.divisor > 1:
            own = scratch.get("own", size * form.growth)
            self._arithmetic.widen(own, piece.source, count, form.datatype, form.divisor)
        if not self._hosts.leads:
            self._neighbours.reduce(own, None, *how)
            return NOTHING
        if self._before is not None:
            self._channel.take(self._before)
            self._arithmetic.reduce(total, [total, own], *how)
            own = total
        room = piece.target
        if room is None:
            passes_here = piece.root is None or piece.root <= self._hosts.own[-1]
            room = scratch.get(("result", slot), size) if passes_here else NOTHING
        if self._after is None and form.growth == 1:
            self._neighbours.reduce(own, room, *how)
            return room
        onward = scratch.get(("out", slot), size * form.growth)
        self._neighbours.reduce(own, onward, *how)
        if self._after is None:
            self._arithmetic.narrow(room, onward, count, form.datatype)
        else:
            self._channel.post([(self._after, onward)], [(self._after, room)])
        return room

    def _back(self, piece: Piece, room: Tensor) -> None:
        hosts, (_, target, root) = self._hosts, piece
        if self._after is not None:
            self._channel.take(self._after)
        if self._before is not None:
            goes_on = root is None or root < hosts.leader
            self._channel.post([(self._before, room if goes_on else NOTHING)], [])
        if root is None:
            assert target is not None
            self._neighbours.broadcast(target, target, hosts.leader)
        elif hosts.leads and root in hosts.own[1:]:
            self._neighbours.send(room, root)
        elif not hosts.leads and target is not None:
            self._neighbours.recv(target, hosts.leader)


class _Form(NamedTuple):
    """How a running total is kept, so that nothing is rounded that one host would not round."""

    datatype: int
    item_bytes: int
    total_type: int
    #: A total's size over an input's.
    growth: int
    op: int
    #: What each input is divided by first.
    divisor: int


def _form_of(wire_type: WireType, ranks: int) -> _Form:
    carrier, datatype, scale, op, _ = wire_type
    item_bytes = carrier.itemsize // scale
    rounds = datatype >= DataType.Float16 and item_bytes < 4 and op not in (RedOp.Max, RedOp.Min)
    total_type, growth = (DataType.Float32.value, 4 // item_bytes) if rounds else (datatype, 1)
    op, divisor = (RedOp.Sum.value, ranks) if op == RedOp.Avg else (op, 1)
    return _Form(datatype, item_bytes, total_type, growth, op, divisor)
