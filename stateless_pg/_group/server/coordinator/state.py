"""Who talks to the coordinator, and what it asks the server to do in return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stateless_pg._core.failure import Cause
from stateless_pg._group.protocol.framing import Message

#: Returns a store key's value, if that has exactly the given size.
Fetch = Callable[[str, int], bytes | None]


@dataclass(eq=False)
class Peer:
    """One connection, and so at most one member of one group."""

    host: str
    pid: int
    machine: str
    #: Whether it is in the server's own process.
    hosting: bool
    has_asked: bool = False

    def __str__(self) -> str:
        return f"pid {self.pid} on {self.host}"


@dataclass
class Effects:
    messages: list[tuple[Peer, Message]] = field(default_factory=list)
    #: Store keys that every reader has read.
    spent_keys: list[str] = field(default_factory=list)
    #: Key prefixes of groups that have ended.
    spent_prefixes: list[str] = field(default_factory=list)
    #: Their queues, which a search of the store does not find.
    spent_queues: list[bytes] = field(default_factory=list)

    def answer(self, peer: Peer, request: int, value: Any = None) -> None:
        self.messages.append((peer, ["ok", request, value]))

    def refuse(self, peer: Peer, request: int, cause: Cause) -> None:
        self.messages.append((peer, ["error", request, cause.to_wire()]))
