"""How each step's data moves, once the ranks have agreed on the step.

Every element is reduced from all its inputs at once and in rank order, as the host library does it,
so the results have the same bits as on shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from stateless_pg._comm.backends.gloo.arithmetic import Arithmetic
from stateless_pg._comm.backends.gloo.broadcast import Broadcast
from stateless_pg._comm.backends.gloo.buffers import (
    ALIGNMENT,
    as_bytes,
    blank,
    copy,
    pieces,
    shares,
)
from stateless_pg._comm.backends.gloo.channel import DIRECT_BYTES, Channel
from stateless_pg._comm.plan.steps import Step

#: What a rank takes in before it asks for more. It bounds scratch memory, and the time to stop.
ROUND_BYTES = 8 << 20
#: Below this a step's data is on its way as soon as the ranks have met, like a buffered send.
#: So it can succeed although its receiver has just died.
_LARGE_BYTES = 64 << 10


class Algorithms:
    def __init__(self, channel: Channel, rank: int, size: int, arithmetic: Arithmetic) -> None:
        self._channel = channel
        self._rank = rank
        self._size = size
        self._arithmetic = arithmetic
        self._others = [(rank + turn) % size for turn in range(1, size)]
        self._piece = max(ROUND_BYTES // size // ALIGNMENT, 1) * ALIGNMENT

    def is_large(self, step: Step) -> bool:
        """Whether the ranks must hear that its data has arrived. See `Channel.part`."""
        return step.nbytes > _LARGE_BYTES

    def run(self, step: Step) -> None:
        if step.numel:
            getattr(self, f"_{step.name}_step")(step, as_bytes(step.source), as_bytes(step.target))

    def _send_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        self._channel.post([(step.peer, part) for part in source.split(ROUND_BYTES)], [])

    def _recv_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        for part in target.split(ROUND_BYTES):
            self._channel.swap([], [(step.peer, part)])

    def _broadcast_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        takers = [rank for rank in range(self._size) if rank != step.peer]
        onward = Broadcast(self._channel, step.peer, takers, target.numel())
        if self._rank != step.peer:
            for _ in onward.arrivals(self._rank, pieces(target, ROUND_BYTES)):
                pass
            return
        copy(target, source)
        for piece in pieces(target, ROUND_BYTES):
            onward.offer(piece)

    def _all_gather_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        rows = target.view(self._size, -1)
        for piece in self._pieces(len(source)):
            self._spread(source[piece], rows[:, piece].unbind())
            copy(rows[self._rank, piece], source[piece])

    def _reduce_scatter_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        rows = source.view(self._size, -1)
        for piece in self._pieces(len(target)):
            self._reduce_shares(step, rows[:, piece].unbind(), target[piece])

    def _all_reduce_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        if len(source) * len(self._others) <= DIRECT_BYTES:
            kept = blank(len(source))  # in place, the result overwrites what is still being sent
            copy(kept, source)
            self._reduce_shares(step, [kept] * self._size, target)
            return
        for given, wanted in zip(source.split(ROUND_BYTES), target.split(ROUND_BYTES), strict=True):
            results = shares(wanted, self._size)
            self._reduce_shares(step, shares(given, self._size), results[self._rank])
            self._spread(results[self._rank], results)

    def _reduce_step(self, step: Step, source: Tensor, target: Tensor) -> None:
        for piece in self._pieces(len(source)):
            if self._rank == step.peer:
                self._combine(step, self._collect(source[piece]), target[piece])
            else:
                self._channel.post([(step.peer, source[piece])], [])

    def _spread(self, own: Tensor, rooms: Sequence[Tensor]) -> None:
        others = self._others
        self._channel.swap([(peer, own) for peer in others], [(p, rooms[p]) for p in others])

    def _reduce_shares(self, step: Step, parts: Sequence[Tensor], result: Tensor) -> None:
        self._channel.post([(peer, parts[peer]) for peer in self._others], [])
        self._combine(step, self._collect(parts[self._rank]), result)

    def _collect(self, own: Tensor) -> list[Tensor]:
        inputs = [own if rank == self._rank else blank(len(own)) for rank in range(self._size)]
        self._channel.swap([], [(peer, inputs[peer]) for peer in self._others])
        return inputs

    def _combine(self, step: Step, inputs: Sequence[Tensor], result: Tensor) -> None:
        carrier, datatype, scale, op, _ = step.wire_type
        count = len(result) * scale // carrier.itemsize
        self._arithmetic.reduce(result, inputs, count, datatype, op)

    def _pieces(self, size: int) -> Iterator[slice]:
        return (slice(start, start + self._piece) for start in range(0, size, self._piece))
