"""A server whose address and token are passed round through Ray, and the way into it."""

from __future__ import annotations

import secrets
from typing import NamedTuple

import torch

from stateless_pg._comm import PyNcclCommunicator, internals_of
from stateless_pg._core.failure import SERVER_LOST, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._group import RendezvousServer, StatelessProcessGroup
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


def server_was_lost(error: BaseException) -> bool:
    """Whether joining raised `error` for the loss of the server, as against that of a rank."""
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
    internals_of(comm).own_group()
    return comm
