"""A group's messages from one rank to another, and the calls that wait on them."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stateless_pg._core.failure import Cause
from stateless_pg._group.protocol.framing import ProtocolError
from stateless_pg._group.protocol.messages import ANY, MOST_UNREAD_BYTES, STILL_USABLE
from stateless_pg._group.server.coordinator.state import Effects, Peer

#: A source and a destination.
_Pair = tuple[int, int]


class Wait(NamedTuple):
    request: int
    call: str
    since: float


@dataclass
class _Queue:
    #: The keys, the weight and the serial number of each message.
    messages: deque[tuple[list[str], int, int]] = field(default_factory=deque)
    weight: int = 0


class Queues:
    def __init__(self, peers: Sequence[Peer], out: Effects) -> None:
        self._peers = peers
        self._out = out
        self._queues: dict[_Pair, _Queue] = {}
        self._receives: dict[_Pair, Wait] = {}
        #: The sends that wait for room, each with its weight.
        self._sends: dict[_Pair, tuple[Wait, int]] = {}
        self._taken: Counter[_Pair] = Counter()
        #: Messages and deaths are numbered together, so a receive from any rank gets the oldest.
        self._serials = itertools.count()
        #: For each destination, the source of each waiting message, by its serial number.
        self._sources: defaultdict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)
        self._deaths: list[tuple[int, Cause]] = []

    def receivers(self) -> set[int]:
        """The ranks for which something is waiting."""
        return {dst for _, dst in self._queues}

    def holds(self, src: int, dst: int) -> bool:
        return (src, dst) in self._queues

    def waits(self) -> list[tuple[int, Wait, int]]:
        """Each with the rank that waits, and the rank that it waits for, or `ANY`."""
        waits = [(dst, wait, src) for (src, dst), wait in self._receives.items()]
        return waits + [(src, wait, dst) for (src, dst), (wait, _) in self._sends.items()]

    def ask_for_room(self, src: int, dst: int, wait: Wait, weight: int) -> None:
        if (src, dst) in self._sends:
            raise ProtocolError("a member is sending twice to one rank")
        self._sends[src, dst] = wait, weight
        self._offer_room(src, dst)

    def put(self, src: int, dst: int, request: int, keys: list[str], weight: int) -> None:
        queue = self._queues.setdefault((src, dst), _Queue())
        serial = next(self._serials)
        queue.messages.append((keys, weight, serial))
        self._sources[dst][serial] = src
        queue.weight += weight
        if wait := self._receives.pop((src, dst), None):
            self._out.answer(self._peers[dst], wait.request)
        if wait := self._receives.pop((ANY, dst), None):
            self._point_to(src, dst, wait)
        self._out.answer(self._peers[src], request, min(queue.weight, MOST_UNREAD_BYTES))

    def look(self, src: int, dst: int, wait: Wait) -> None:
        """Only `take` consumes, so a receiver that gives up loses nothing."""
        if (src, dst) in self._receives:
            raise ProtocolError("a member is receiving twice from one rank")
        if (src, dst) in self._queues:
            self._out.answer(self._peers[dst], wait.request)
        else:
            self._receives[src, dst] = wait

    def look_anywhere(self, dst: int, wait: Wait, deaths_heard: int, alone: Cause | None) -> None:
        """Answer with the oldest message or unheard death. With neither, `alone` is the error."""
        if (ANY, dst) in self._receives:
            raise ProtocolError("a member is receiving twice from any rank")
        oldest = next(iter(self._sources[dst].items()), None)
        death = self._deaths[deaths_heard] if deaths_heard < len(self._deaths) else None
        if oldest and not (death and death[0] < oldest[0]):
            self._point_to(oldest[1], dst, wait)
        elif loss := death[1] if death else alone:
            self._out.refuse(self._peers[dst], wait.request, loss)
        else:
            self._receives[ANY, dst] = wait

    def take(self, src: int, dst: int) -> None:
        queue = self._queues[src, dst]
        keys, weight, serial = queue.messages.popleft()
        del self._sources[dst][serial]
        self._taken[src, dst] += 1
        self._out.spent_keys += keys
        queue.weight -= weight
        if not queue.messages:
            del self._queues[src, dst]
        if (src, dst) in self._sends:
            self._offer_room(src, dst)

    def expire(self, rank: int, request: int, seconds: float, gone: Container[int]) -> None:
        for waiter, wait, other in self.waits():
            if (waiter, wait.request) != (rank, request):
                continue
            late = [other]
            if other == ANY:
                del self._receives[ANY, rank]
                text = f"nothing came from any rank within {seconds:g} s"
                late = [r for r in range(len(self._peers)) if r != rank and r not in gone]
            elif self._receives.get((other, rank)) is wait:
                del self._receives[other, rank]
                text = f"nothing came from rank {other} within {seconds:g} s"
            else:
                del self._sends[rank, other]
                text = (
                    f"rank {other} has yet to receive what this rank sent before, and no more than "
                    f"{MOST_UNREAD_BYTES >> 20} MiB may be unread; after {seconds:g} s, this "
                    "message was not sent"
                )
            cause = Cause("timeout", text + STILL_USABLE, late)
            self._out.refuse(self._peers[rank], request, cause)

    def leave(self, rank: int, loss: Cause, died: bool, alone: Cause | None) -> None:
        """`alone` is the error for the one rank that remains, if only one does."""
        self._sources.pop(rank, None)
        if died:
            self._deaths.append((next(self._serials), loss))
        for pair in [pair for pair in self._queues if pair[1] == rank]:
            self._out.spent_keys += [k for m in self._queues.pop(pair).messages for k in m[0]]
        for waiter, wait, other in self.waits():
            if other == rank != waiter:
                self._out.refuse(self._peers[waiter], wait.request, loss)
            elif other == ANY and waiter != rank and (news := loss if died else alone):
                del self._receives[ANY, waiter]
                self._out.refuse(self._peers[waiter], wait.request, news)
        for waiting in (self._receives, self._sends):
            for pair in [pair for pair in waiting if rank in pair]:
                del waiting[pair]

    def end_waits(self) -> None:
        self._receives.clear()
        self._sends.clear()

    def _point_to(self, src: int, dst: int, wait: Wait) -> None:
        """The count lets the member see if another of its threads has taken the message since."""
        self._out.answer(self._peers[dst], wait.request, [src, self._taken[src, dst]])

    def _offer_room(self, src: int, dst: int) -> None:
        wait, weight = self._sends[src, dst]
        queue = self._queues.get((src, dst))
        if not queue or queue.weight + weight <= MOST_UNREAD_BYTES:
            del self._sends[src, dst]
            self._out.answer(self._peers[src], wait.request)
