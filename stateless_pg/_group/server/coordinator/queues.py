"""A group's messages from one rank to another, and the calls that wait on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stateless_pg._core.failure import Cause
from stateless_pg._group.protocol.framing import ProtocolError
from stateless_pg._group.protocol.messages import MOST_UNREAD_BYTES
from stateless_pg._group.server.coordinator.state import Effects, Peer

#: A source and a destination.
_Pair = tuple[int, int]


class Wait(NamedTuple):
    request: int
    call: str
    since: float


@dataclass
class _Queue:
    #: The keys and the weight of each message.
    messages: deque[tuple[list[str], int]] = field(default_factory=deque)
    weight: int = 0


class Queues:
    def __init__(self, peers: Sequence[Peer], out: Effects) -> None:
        self._peers = peers
        self._out = out
        self._queues: dict[_Pair, _Queue] = {}
        self._receives: dict[_Pair, Wait] = {}
        #: The sends that wait for room, each with its weight.
        self._sends: dict[_Pair, tuple[Wait, int]] = {}

    def receivers(self) -> set[int]:
        """The ranks for which something is waiting."""
        return {dst for _, dst in self._queues}

    def holds(self, src: int, dst: int) -> bool:
        return (src, dst) in self._queues

    def waits(self) -> list[tuple[int, Wait, int]]:
        """Each with the rank that waits, and the rank that it waits for."""
        waits = [(dst, wait, src) for (src, dst), wait in self._receives.items()]
        return waits + [(src, wait, dst) for (src, dst), (wait, _) in self._sends.items()]

    def ask_for_room(self, src: int, dst: int, wait: Wait, weight: int) -> None:
        if (src, dst) in self._sends:
            raise ProtocolError("a member is sending twice to one rank")
        self._sends[src, dst] = wait, weight
        self._offer_room(src, dst)

    def put(self, src: int, dst: int, request: int, keys: list[str], weight: int) -> None:
        queue = self._queues.setdefault((src, dst), _Queue())
        queue.messages.append((keys, weight))
        queue.weight += weight
        if wait := self._receives.pop((src, dst), None):
            self._out.answer(self._peers[dst], wait.request)
        self._out.answer(self._peers[src], request, min(queue.weight, MOST_UNREAD_BYTES))

    def look(self, src: int, dst: int, wait: Wait) -> None:
        """Only `take` consumes, so a receiver that gives up loses nothing."""
        if (src, dst) in self._receives:
            raise ProtocolError("a member is receiving twice from one rank")
        if (src, dst) in self._queues:
            self._out.answer(self._peers[dst], wait.request)
        else:
            self._receives[src, dst] = wait

    def take(self, src: int, dst: int) -> None:
        queue = self._queues[src, dst]
        keys, weight = queue.messages.popleft()
        self._out.spent_keys += keys
        queue.weight -= weight
        if not queue.messages:
            del self._queues[src, dst]
        if (src, dst) in self._sends:
            self._offer_room(src, dst)

    def expire(self, rank: int, request: int, seconds: float) -> None:
        for waiter, wait, other in self.waits():
            if (waiter, wait.request) != (rank, request):
                continue
            if self._receives.get((other, rank)) is wait:
                del self._receives[other, rank]
                text = f"nothing came from rank {other} within {seconds:g} s"
            else:
                del self._sends[rank, other]
                text = (
                    f"rank {other} has yet to receive what this rank sent before, and no more than "
                    f"{MOST_UNREAD_BYTES >> 20} MiB may be unread; after {seconds:g} s, this "
                    "message was not sent"
                )
            cause = Cause("timeout", f"{text}; the group is still usable", (other,))
            self._out.refuse(self._peers[rank], request, cause)

    def leave(self, rank: int, loss: Cause) -> None:
        for pair in [pair for pair in self._queues if pair[1] == rank]:
            self._out.spent_keys += [k for keys, _ in self._queues.pop(pair).messages for k in keys]
        for waiter, wait, other in self.waits():
            if other == rank != waiter:
                self._out.refuse(self._peers[waiter], wait.request, loss)
        for waiting in (self._receives, self._sends):
            for pair in [pair for pair in waiting if rank in pair]:
                del waiting[pair]

    def end_waits(self) -> None:
        self._receives.clear()
        self._sends.clear()

    def _offer_room(self, src: int, dst: int) -> None:
        wait, weight = self._sends[src, dst]
        queue = self._queues.get((src, dst))
        if not queue or queue.weight + weight <= MOST_UNREAD_BYTES:
            del self._sends[src, dst]
            self._out.answer(self._peers[src], wait.request)
