"""Who talks to the coordinator, what it says in return, and what its groups have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stateless_pg._core.failure import Cause
from stateless_pg._group.protocol.framing import Message
from stateless_pg._group.protocol.messages import TICKET_BYTES
from stateless_pg._group.server.coordinator.storage import Storage

GIVEN_UP = "the server has given this rank up for lost; come back by a new join"


class Refusal(Exception):
    """Turns one joiner away, and nobody else."""


@dataclass(eq=False)
class Peer:
    """One lifeline, and so at most one member of one group."""

    host: str
    pid: int
    machine: str
    #: Whether it is in the server's own process.
    hosting: bool
    ticket: bytes = bytes(TICKET_BYTES)
    #: Whether it made its request before, to a server that was then lost.
    is_repeating: bool = False
    has_asked: bool = False

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}" if self.pid else "not seen since the restart"


class Wait(NamedTuple):
    request: int
    call: str
    since: float


@dataclass
class Effects:
    messages: list[tuple[Peer, Message]] = field(default_factory=list)

    def tell(self, peer: Peer, *message: Any) -> None:
        self.messages.append((peer, list(message)))

    def answer(self, peer: Peer, request: int, value: Any = None) -> None:
        self.messages.append((peer, ["ok", request, value]))

    def refuse(self, peer: Peer, request: int, cause: Cause) -> None:
        self.messages.append((peer, ["error", request, cause.to_wire()]))


@dataclass
class Shared:
    out: Effects
    storage: Storage
    #: Whether members remember their groups, to restore them on the next server.
    resumable: bool
    #: Whether anybody waits to be admitted to a group of this lineage.
    has_newcomers: Callable[[str], bool]
    #: How many groups have broken or failed to form, by the cause's kind.
    failures: Counter[str] = field(default_factory=Counter)


class Terms(NamedTuple):
    """What a group is, apart from its members."""

    id: str
    #: The label in errors and in `status`.
    name: str
    #: The name by which newcomers ask for it. `shrink` and `grow` pass it on.
    lineage: str
    #: Its members' timeout, for which an exit waits to deliver what was sent.
    seconds: float
    #: The ids of its latest ancestors that were shrunk, none of which may be shrunk again.
    replaces: list[str]
