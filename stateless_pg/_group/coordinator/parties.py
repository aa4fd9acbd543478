"""Who talks to the coordinator, and what it asks the server to do in return."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stateless_pg._group.cause import Cause
from stateless_pg._group.wire import Message, frame

#: The request number under which a connection's one request to join is answered.
JOIN_REQUEST = 0
#: The number of every collective. A member is in one at a time, and one that fails is its last.
COLLECTIVE = 1
#: The answers to it, apart from the value itself: go on, or confirm any write and arrive again.
GO: Message = ["ok", COLLECTIVE, None]
GO_FRAME = frame(GO)
AGAIN: Message = ["ok", COLLECTIVE, False]
#: A collective's value of up to this size is read from the store once, and comes with the answer.
HANDED_BYTES = 1 << 14
#: The collective that ends a split, where each rank arrives once its own part has formed.
SPLIT_FORMED = "split (forming)"

#: What may wait on the server from one rank to another. A larger message waits there alone.
MOST_UNREAD_BYTES = 256 << 20
#: The lane of a communicator's collectives. Sends to rank r have 2r, and receives from it 2r + 1.
COLLECTIVES = -1
#: Where the keys of `group.store` are, among the group's.
USER_KEYS = "user"

#: Returns a store key's value, if that has exactly the given size.
Fetch = Callable[[str, int], bytes | None]


def weight_of(message_bytes: int) -> int:
    """What a message counts for toward `MOST_UNREAD_BYTES`, which so bounds their number too."""
    return max(message_bytes, 4096)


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
