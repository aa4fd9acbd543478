"""What a communicator learns of its peers, and tells them, apart from its tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Protocol

from stateless_pg._core.callers import Told
from stateless_pg._core.deadline import GRACE
from stateless_pg._core.failure import Cause
from stateless_pg._group.protocol import messages
from stateless_pg._group.protocol.framing import Message, ProtocolError


class Dependent(Protocol):
    """What must end with the group: a communicator."""

    def abort(self, reason: str) -> None: ...

    def close(self, cause: Cause, block: bool) -> None: ...

    def check_outputs(self) -> None:
        """Once closed: raise `Failure` if this thread has yet to hear that its calls failed."""


@dataclass
class News:
    """What the coordinator has said of one communicator."""

    #: For each rank that destroyed it: its collectives, and its sends to and receives from here.
    retired: dict[int, list[int]] = field(default_factory=dict)
    #: For each rank, the number of the last collective that it announced itself the root of.
    roots: dict[int, int] = field(default_factory=dict)
    #: For each lane, how many calls it was told of, and how many all ranks have made alike.
    reported: dict[int, int] = field(default_factory=dict)
    agreed: dict[int, int] = field(default_factory=dict)
    words: set[str] = field(default_factory=set)


class PeerMonitor:
    """By itself it knows only of this rank's failures. A `Lifeline` is one with a coordinator.

    It holds no reference that keeps a group alive. docs/protocol.md has each message's meaning.
    """

    has_coordinator = False

    def __init__(self, rank: int, world_size: int, label: str) -> None:
        self.rank, self.world_size, self.label = rank, world_size, label
        #: Why the group cannot be used. Only closing replaces it. The fast path reads it from C.
        self.cause: Cause | None = None
        #: Why the coordinator cannot be reached. It implies a `cause`.
        self.lost: Cause | None = None
        #: Whether the coordinator has told the members that the group is broken.
        self.announced = False
        #: The ranks in the server's process.
        self.hosts: list[int] = []
        #: By rank. They are announced once somebody has called `watch`.
        self.departures: dict[int, Cause] = {}
        #: How many collectives of the group this rank has begun at the server.
        self.rounds = 0
        #: For each rank whose only thread was found waiting in one: its number, and the call.
        self._stuck: dict[int, tuple[int, str]] = {}
        self.dependents: set[Dependent] = set()
        self.told = Told()
        self._by_comm_id: dict[int, News] = {}

    def fileno(self) -> int:
        """Readable when `poll` would find something."""
        return -1

    def wait(self, done: Callable[[], object], until: float) -> bool:
        return bool(done())

    def poll(self) -> Cause | None:
        """Take in what has arrived, without waiting."""
        self.wait(lambda: self.lost, 0.0)
        return self.cause

    def await_cause(self, seconds: float) -> Cause | None:
        self.wait(lambda: self.cause, monotonic() + seconds)
        return self.cause

    def fail(self, cause: Cause, patience: float = GRACE) -> Cause:
        """Break the group, and return the cause that stands: another rank's may have come first."""
        if self.poll() is None:
            self._tell(["fail", cause.to_wire()])
            if cause.kind != "closed":  # which the others hear as this rank's loss
                self.await_cause(patience)
        self.cause = self.cause or cause
        return self.cause

    def failure_or_departure(self) -> Cause | None:
        """Why something that needs every rank, such as connecting, cannot finish."""
        return self.cause or next(iter(self.departures.values()), None)

    def stuck_without_us(self) -> dict[int, str]:
        """Ranks that can do nothing until this one makes a group collective, and that call."""
        return {rank: call for rank, (number, call) in self._stuck.items() if number > self.rounds}

    def news_of(self, comm_id: int) -> News:
        """It is kept up to date until `forget`."""
        return self._by_comm_id.setdefault(comm_id, News())

    def forget(self, comm_id: int) -> None:
        self._by_comm_id.pop(comm_id, None)

    def watch(self) -> None:
        self._tell(["watch"])

    def unwatch(self) -> None:
        self._tell(["unwatch"])

    def mark(self, comm_id: int, collectives: int) -> None:
        self._tell(["mark", comm_id, collectives])

    def retire(self, comm_id: int, collectives: int, sent: list[int], received: list[int]) -> None:
        self._tell(["retire", comm_id, collectives, sent, received])

    def announce_root(self, comm_id: int, number: int) -> None:
        """It travels as a `retire` under the id's complement, which the coordinator passes on."""
        self.retire(~comm_id, number, [0] * self.world_size, [0] * self.world_size)

    def stalled(self, comm_id: int, number: int, call: str, seconds: float) -> None:
        self._tell(["stalled", comm_id, number, call, seconds])

    def waiting(self, call: str, seconds: float, ranks: list[int]) -> None:
        self._tell(["waiting", call, seconds, ranks])

    def waited(self) -> None:
        self._tell(["waited"])

    def report_calls(self, comm_id: int, lane: int, calls: list[str]) -> None:
        reported = self._by_comm_id.get(comm_id, News()).reported
        before = reported.get(lane, 0)
        reported[lane] = before + len(calls)
        self._tell(messages.calls(comm_id, lane, before, calls))

    def say(self, comm_id: int, word: str | list[int]) -> None:
        self._tell(["say", comm_id, word])

    def _tell(self, message: Message) -> None:
        """Here there is nobody to tell."""

    def _hear(self, message: Message) -> None:
        """Tables that other threads loop over are replaced, not changed."""
        match message:
            case ["left", fields]:
                cause = Cause.from_wire(fields)
                self.departures = self.departures | dict.fromkeys(cause.ranks, cause)
            case ["retired", int(comm_id), int(rank), [int(), int(), int()] as counts]:
                if news := self._by_comm_id.get(comm_id):
                    news.retired = news.retired | {rank: counts}
                elif news := self._by_comm_id.get(~comm_id):
                    news.roots[rank] = counts[0]
            case ["stuck", int(rank), int(number), str(call)]:
                self._stuck = self._stuck | {rank: (number, call)}
            case ["agreed", int(comm_id), int(lane), int(count)]:
                self._by_comm_id.get(comm_id, News()).agreed[lane] = count
            case ["asked" | "hurry" | "clear" as word, int(comm_id)]:
                self._by_comm_id.get(comm_id, News()).words.add(word)
            case _:
                raise ProtocolError("it sent a malformed message")
