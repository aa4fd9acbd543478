"""The constants that both ends share, and checks on the shape of the server's larger answers."""

from __future__ import annotations

from typing import Any

from stateless_pg._core.arguments import MAX_WORLD_SIZE
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.protocol.framing import Message, frame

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
#: The source of a receive from any rank.
ANY = -1
#: What a member says in `bye` when nothing has gone wrong. Any other way to leave is a death.
IN_GOOD_ORDER = CLOSED_IT, DROPPED_IT, EXITED = "closed the group", "dropped the group", "exited"
#: How the text of a timeout ends if that broke nothing.
STILL_USABLE = "; the group is still usable"
#: Where the keys of `group.store` are, among the group's.
USER_KEYS = "user"


def weight_of(message_bytes: int) -> int:
    """What a message counts for toward `MOST_UNREAD_BYTES`, which so bounds their number too."""
    return max(message_bytes, 4096)


def membership(answer: Any) -> dict[str, Any]:
    """A member's place in the group that has formed."""
    match answer:
        case {
            "id": str(),
            "name": str(),
            "world_size": int(size),
            "rank": int(rank),
            "local_rank": int(local_rank),
            "hosts": list(hosts),
            "parent_ranks": list() | None as parents,
        } if 0 <= local_rank <= rank < size <= MAX_WORLD_SIZE and all(
            type(number) is int for number in (size, rank, *hosts, *(parents or ()))
        ):
            return dict(answer)
    raise _malformed()


def status(mail: list[Message]) -> list[dict[str, Any]]:
    """Each group, with its members."""
    groups: list[dict[str, Any]] = []
    for message in mail:
        match message:
            case ["group", fields] if _is_group(fields):
                groups.append(fields | {"members": []})
            case ["member", fields] if groups and _is_member(fields):
                groups[-1]["members"].append(fields)
            case _:
                raise _malformed()
    return groups


def _is_group(fields: object) -> bool:
    match fields:
        case {
            "name": str(),
            "state": str(),
            "cause": str() | None,
            "world_size": int(),
            "missing": list(missing),
        }:
            return all(type(rank) is int for rank in missing)
    return False


def _is_member(fields: object) -> bool:
    match fields:
        case {
            "rank": int() | None,
            "host": str(),
            "pid": int(),
            "left": str() | None,
            "waiting": list(waits),
        }:
            return all(map(_is_wait, waits))
    return False


def _is_wait(fields: object) -> bool:
    match fields:
        case {"call": str(), "seconds": float()}:
            return True
    return False


def _malformed() -> Failure:
    text = "the server's answer is malformed; run one version of stateless-pg on every host"
    return Failure(Cause("rendezvous", text))
