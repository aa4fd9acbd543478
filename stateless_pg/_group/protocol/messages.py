"""The constants that both ends share, and checks on the shape of the server's larger answers."""

from __future__ import annotations

from typing import Any, NamedTuple

from stateless_pg._core.arguments import MAX_WORLD_SIZE
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import printable
from stateless_pg._group.protocol.framing import Message, ProtocolError, frame

#: The request number under which a connection's one request to join is answered.
JOIN_REQUEST = 0
#: The number of every collective. A member is in one at a time, and one that fails is its last.
COLLECTIVE = 1
#: The usual answer to it: go on, reading from the store if need be.
GO: Message = ["ok", COLLECTIVE, None]
GO_FRAME = frame(GO)
#: A collective's record of up to this size goes with the arrival, and its value with the answer.
HANDED_BYTES = 1 << 14
#: How the collective that begins a `grow` starts. Its answer is true if a newcomer is waiting.
GROW = "grow("
#: The collective that ends a split, where each rank arrives once its own part has formed.
SPLIT_FORMED = "split (forming)"
#: What may wait on the server from one rank to another. A larger message waits there alone.
MOST_UNREAD_BYTES = 256 << 20
#: The lane of a communicator's collectives. Sends to rank r have 2r, and receives from it 2r + 1.
COLLECTIVES = -1
#: The source of a receive from any rank, and the destination of what all ranks may read.
ANY = -1
#: What a member says in `bye` when nothing has gone wrong. Any other way to leave is a death.
IN_GOOD_ORDER = CLOSED_IT, DROPPED_IT, EXITED = "closed the group", "dropped the group", "exited"
#: How the text of a timeout ends if that broke nothing.
STILL_USABLE = "; the group is still usable"
#: The answer to a `grow` that found all its newcomers gone.
NOBODY = Cause("rendezvous", "no newcomer is waiting any more")
#: A joiner's random mark, by which a restarted server finds a seat that it was not yet told of.
TICKET_BYTES = 8
#: How many of the groups that were last formed out of its own a member remembers.
CHILDREN_KEPT = 4
#: A name in `group.store` can be that of a value, and of a queue.
VALUE, QUEUE = b"k", b"q"
LONGEST_KEY = 8191
MOST_WRITTEN_BYTES = 15 << 20

#: Where an object lies: its source or `COLLECTIVES`, its number, and its destination or `ANY`.
Slot = tuple[int, int, int]
#: A slot has a record from each writer, and may have chunks, which are numbered from 0.
RECORD = -1


class Departure(NamedTuple):
    rank: int
    how: str
    #: Its place among the group's messages and departures.
    serial: int
    #: How many collectives had been completed.
    completed: int

    @staticmethod
    def from_wire(fields: object) -> Departure:
        match fields:
            case [int(rank), str(how), int(serial), int(completed)]:
                return Departure(rank, printable(how[:1000]), serial, completed)
        raise ProtocolError("a departure is malformed")


def weight_of(message_bytes: int) -> int:
    """What a message counts for toward `MOST_UNREAD_BYTES`, which so bounds their number too."""
    return max(message_bytes, 4096)


def calls(comm_id: int, lane: int, before: int, described: list[str]) -> Message:
    table = {text: index for index, text in enumerate(dict.fromkeys(described))}
    return ["calls", comm_id, lane, before, list(table), [table[call] for call in described]]


def membership(answer: Any) -> dict[str, Any]:
    """A member's place in the group that has formed."""
    match answer:
        case {
            "id": str(),
            "name": str(),
            "lineage": str(),
            "world_size": int(size),
            "rank": int(rank),
            "local_rank": int(local_rank),
            "hosts": list(hosts),
            "parent_ranks": list() | None as parents,
        } if (
            0 <= local_rank <= rank < size <= MAX_WORLD_SIZE
            and all(type(number) is int for number in (size, rank, *hosts))
            and all(parent is None or type(parent) is int for parent in parents or ())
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
