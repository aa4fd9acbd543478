"""An actor's side of `ActorGroup.connect`: the communicators that it has, by name.

Functions that take the actor first are run in it by the driver.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable
from typing import NamedTuple

from stateless_pg._comm import Device, PyNcclCommunicator
from stateless_pg._core.deadline import Deadline
from stateless_pg._group import join_running_server, members_with_token
from stateless_pg.integrations.ray import _node, _server, _uses
from stateless_pg.integrations.ray._server import Place, ServerAddress

# A name is used again after a rebuild, so late requests say which group they mean by its token.
_held: dict[str, tuple[bytes, PyNcclCommunicator]] = {}
# By token: the highest number of a call that has started here.
_reached: dict[bytes, int] = {}
_lock = threading.Lock()

_MISSED = "an earlier call of the driver's never ran in this actor, or failed outside its method"


class Ticket(NamedTuple):
    """Goes with a call, for each of the actor's groups, and shows whether it is still in step."""

    token: bytes
    #: Counts, from 1, the calls that Ray starts in order. None for any other.
    number: int | None
    #: The driver knows already that the actor has missed a call.
    behind: bool


def get_communicator(name: str) -> PyNcclCommunicator:
    """In an actor: its communicator in the group that `ActorGroup.connect` made under `name`."""
    with _lock:
        if name not in _held:
            raise ValueError(
                f"this actor is in no group named {name!r}, but in {sorted(_held)}; "
                "call ActorGroup.connect on the driver first"
            )
        return _held[name][1]


def join(
    actor: object,
    server_address: ServerAddress,
    place: Place,
    device: Device | None,
    seconds: float,
    in_order: bool,
) -> None:
    """`in_order` says that Ray runs all of this actor's calls one by one, as they were made."""
    chosen = _node.choose_device(device)
    group = join_running_server(server_address, place, Deadline(seconds), seconds)
    comm = _server.communicator_owning(group, chosen)
    if comm.backend == "nccl" or not in_order:
        _uses.watch(comm)
    with _lock:
        former = _held.get(place.name)
        _held[place.name] = server_address.token, comm
        _reached[server_address.token] = 0
    if former:
        former[1].destroy()


def leave(actor: object, name: str, token: bytes) -> None:
    with _lock:
        held = _held.pop(name) if name in _held and _held[name][0] == token else None
        _reached.pop(token, None)
    if held:
        held[1].destroy()
    for member in members_with_token([token]):
        member.close()


def admit(tickets: Iterable[Ticket]) -> None:
    """Before a call's method runs: abort the groups in which this actor has missed a call."""
    missed = []
    with _lock:
        for token, number, behind in tickets:
            # It has no count once it has left or been restarted.
            if number is not None and token in _reached:
                behind = behind or number > _reached[token] + 1
                _reached[token] = max(_reached[token], number)
            if behind:
                missed.append(token)
    if missed:
        abort(missed, _MISSED)


def abort(tokens: Collection[bytes], reason: str) -> None:
    members = members_with_token(tokens)
    for member in members:
        member.abort(reason)
    # On a GPU, a communicator would go on taking calls until its watchdog had seen the abort.
    for each in [each for member in members for each in list(member.lifeline.dependents)]:
        each.abort(reason)
