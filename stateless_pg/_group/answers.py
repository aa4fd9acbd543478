"""Checks the server's larger answers, so that the code that uses them can trust their shape."""

from __future__ import annotations

from typing import Any

from stateless_pg._group.cause import Cause, Failure
from stateless_pg._group.wire import MAX_WORLD_SIZE, Message


def terms(answer: Any) -> dict[str, Any]:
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
