"""A server whose address and token are passed round through Ray, and the way into it."""

from __future__ import annotations

import secrets
from typing import NamedTuple

import torch

from stateless_pg._comm.communicator import PyNcclCommunicator
from stateless_pg._core.call import Call
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import SERVER_LOST, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._group.client import join
from stateless_pg._group.client.member import describe_group
from stateless_pg._group.process_group import StatelessProcessGroup
from stateless_pg._group.server.public import RendezvousServer
from stateless_pg._os.address import parse_address, resolve
from stateless_pg.integrations.ray import _node


class ServerAddress(NamedTuple):
    address: str
    token: bytes


class Place(NamedTuple):
    name: str
    world_size: int
    rank: int


def open_server() -> tuple[RendezvousServer, ServerAddress]:
    token = secrets.token_bytes(32)
    server = RendezvousServer(_node.address(), token=token)
    return server, ServerAddress(server.address, token)


def enter(
    server_address: ServerAddress,
    place: Place,
    deadline: Deadline,
    seconds: float,
    *,
    hosts: tuple[int, ...] = (),
    allow_pickle: bool = False,
) -> StatelessProcessGroup:
    """`join`, except that the server is known to have started, so its absence is not waited out.

    That is a `PeerLostError` which blames `hosts`. `seconds` is the group's timeout from then on.
    """
    with Call("join", describe_group(place.name, server_address.address)):
        request = join.join_request(*place, Deadline(seconds), {})
        found = resolve(*parse_address(server_address.address), deadline), request
        joined = join.enter(lambda: found, server_address.token, deadline, hosts, patient=False)
    group = StatelessProcessGroup.__new__(StatelessProcessGroup)
    return group._take_place(
        joined, server_address.address, server_address.token, seconds, allow_pickle
    )


def server_was_lost(error: BaseException) -> bool:
    """Whether `enter` raised `error` for the loss of its server, as against that of a rank."""
    failure = error.__context__  # `Call` hides it from tracebacks, but keeps it
    return isinstance(failure, Failure) and failure.cause.reason == SERVER_LOST


def communicator_owning(group: StatelessProcessGroup, device: torch.device) -> PyNcclCommunicator:
    """The group is closed when the communicator is destroyed, or if it cannot be made."""
    try:
        comm = PyNcclCommunicator(group, device)
    except BaseException as error:
        group.abort(describe_exception(error))
        group.close()
        raise
    comm._owns_group = True
    return comm
