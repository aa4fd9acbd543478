"""A group's messages from one rank to another, and the calls that wait on them."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stateless_pg._core.failure import Cause
from stateless_pg._group.protocol.framing import ProtocolError
from stateless_pg._group.protocol.messages import ANY, MOST_UNREAD_BYTES, STILL_USABLE
from stateless_pg._group.server.coordinator.state import Peer, Shared, Wait
from stateless_pg._group.server.coordinator.storage import Parcels

#: A source and a destination.
_Pair = tuple[int, int]


class Queued(NamedTuple):
    #: Its number among the messages of its pair.
    number: int
    weight: int
    serial: int


@dataclass
class _Queue:
    messages: deque[Queued] = field(default_factory=deque)
    weight: int = 0


class Queues:
    def __init__(self, peers: Sequence[Peer], shared: Shared, parcels: Parcels) -> None:
        self._peers = peers
        self._out = shared.out
        #: Whether senders keep their messages, and so are told what becomes of them.
        self._kept = shared.resumable
        self._parcels = parcels
        self._queues: dict[_Pair, _Queue] = {}
        self._receives: dict[_Pair, Wait] = {}
        #: The sends that wait for room, each with its weight.
        self._sends: dict[_Pair, tuple[Wait, int]] = {}
        self._taken: Counter[_Pair] = Counter()
        #: Messages and deaths are numbered together, so a receive from any rank gets the oldest.
        self.last_serial = 0
        #: For each destination, the source of each waiting message, by its serial number.
        self._sources: defaultdict[int, OrderedDict[int, int]] = defaultdict(OrderedDict)
        self._deaths: list[tuple[int, Cause]] = []

    def receivers(self) -> set[int]:
        """The ranks for which something is waiting."""
        return {dst for _, dst in self._queues}

    def receivers_from(self, src: int) -> set[int]:
        return {dst for each, dst in self._queues if each == src}

    def holds(self, src: int, dst: int) -> bool:
        return (src, dst) in self._queues

    def waiting(self, src: int, dst: int) -> list[Queued]:
        return list(self._queues[src, dst].messages) if self.holds(src, dst) else []

    def taken(self, src: int, dst: int) -> int:
        return self._taken[src, dst]

    def last(self, src: int, dst: int) -> int:
        """The number of the last message that is waiting or was taken."""
        queue = self._queues.get((src, dst))
        return queue.messages[-1].number if queue else self._taken[src, dst]

    def next_serial(self) -> int:
        self.last_serial += 1
        return self.last_serial

    def restore(self, taken: dict[_Pair, int], queued: list[tuple[_Pair, Queued]]) -> None:
        """A message that two ranks kept is listed twice. None is queued behind a lost one."""
        self._taken.update(taken)
        for (src, dst), message in sorted(queued, key=lambda each: each[1].serial):
            self.last_serial = max(self.last_serial, message.serial)
            if (
                message.number == self.last(src, dst) + 1
                and message.serial not in self._sources[dst]
            ):
                self._enqueue(src, dst, message)

    def waits(self) -> list[tuple[int, Wait, int]]:
        """Each with the rank that waits, and the rank that it waits for, or `ANY`."""
        waits = [(dst, wait, src) for (src, dst), wait in self._receives.items()]
        return waits + [(src, wait, dst) for (src, dst), (wait, _) in self._sends.items()]

    def ask_for_room(self, src: int, dst: int, wait: Wait, weight: int) -> None:
        if (src, dst) in self._sends:
            raise ProtocolError("a member is sending twice to one rank")
        self._sends[src, dst] = wait, weight
        self._offer_room(src, dst)

    def put(self, src: int, dst: int, request: int, number: int, weight: int) -> None:
        """After a restart a message may be announced again, even one that has been taken."""
        slot, last = (src, number, dst), self.last(src, dst)
        if number <= self._taken[src, dst]:
            self._parcels.spend(slot)
        elif number == last + 1 and slot in self._parcels:
            message = Queued(number, weight, self.next_serial())
            self._enqueue(src, dst, message)
            if self._kept:
                self._out.tell(self._peers[src], "queued", dst, *message)
            self._offer_message(src, dst)
        elif number > last:
            raise ProtocolError("a member sent a message that it had not written")
        if self._kept:
            self._out.tell(self._peers[src], "taken", dst, self._taken[src, dst])
        queue = self._queues.get((src, dst), _Queue())
        self._out.answer(self._peers[src], request, min(queue.weight, MOST_UNREAD_BYTES))

    def _enqueue(self, src: int, dst: int, message: Queued) -> None:
        queue = self._queues.setdefault((src, dst), _Queue())
        queue.messages.append(message)
        queue.weight += message.weight
        self._sources[dst][message.serial] = src

    def _offer_message(self, src: int, dst: int) -> None:
        if wait := self._receives.pop((src, dst), None):
            self._out.answer(self._peers[dst], wait.request)
        if wait := self._receives.pop((ANY, dst), None):
            self._point_to(src, dst, wait)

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

    def take(self, src: int, dst: int, count: int) -> None:
        """After a restart, the last may be one that its sender has yet to announce again."""
        if count > self.last(src, dst) + 1:
            raise ProtocolError("a member took a message that was never sent")
        while self._taken[src, dst] < count:
            self._taken[src, dst] += 1
            self._parcels.spend((src, self._taken[src, dst], dst))
            if queue := self._queues.get((src, dst)):
                message = queue.messages.popleft()
                del self._sources[dst][message.serial]
                queue.weight -= message.weight
                if not queue.messages:
                    del self._queues[src, dst]
        if self._kept and not self.holds(src, dst):
            self._out.tell(self._peers[src], "taken", dst, self._taken[src, dst])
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

    def leave(self, rank: int, loss: Cause, death: int | None, alone: Cause | None) -> None:
        """`death` is its serial, if it died. `alone` is the error if only one rank remains."""
        self._sources.pop(rank, None)
        died = death is not None
        if death is not None:
            self._deaths.append((death, loss))
        for src, _ in [pair for pair in self._queues if pair[1] == rank]:
            if self._kept:
                self._out.tell(self._peers[src], "taken", rank, self.last(src, rank))
            del self._queues[src, rank]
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
