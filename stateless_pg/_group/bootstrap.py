"""The exchange by which ranks agree on a communicator, and the groups that upper layers form.

Outside the class itself, only this module reads a group's private state.
"""

from __future__ import annotations

import abc
import contextlib
import secrets
from collections.abc import Sequence
from typing import Any

from stateless_pg._core.call import Call
from stateless_pg._core.deadline import DEFAULT_TIMEOUT, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import rendezvous
from stateless_pg._group.client import join
from stateless_pg._group.client.member import describe_group
from stateless_pg._group.client.monitor import PeerMonitor
from stateless_pg._group.process_group import StatelessProcessGroup
from stateless_pg._group.server import server
from stateless_pg._os.address import format_address, parse_address, resolve
from stateless_pg._store.torch_store import Store


class Bootstrap(abc.ABC):
    """It is needed only while a communicator is made."""

    monitor: PeerMonitor
    #: The host where the ranks met, if that is known.
    rendezvous_host: str | None
    timeout = DEFAULT_TIMEOUT

    @abc.abstractmethod
    def all_gather_obj(self, obj: Any, deadline: Deadline) -> list[Any]:
        """For small plain objects. It raises `Failure`."""

    def private_subgroup(self, deadline: Deadline) -> GroupBootstrap | None:
        """Over a new group of the same ranks, if they have a server."""
        return None

    def refusing(self) -> contextlib.AbstractContextManager[None]:
        """Around the checks of arguments, so that the peers learn of a refusal."""
        return contextlib.nullcontext()

    def frame(self, call: str) -> Call:
        return Call(call, self.monitor.label)


class GroupBootstrap(Bootstrap):
    def __init__(self, group: StatelessProcessGroup, call: str) -> None:
        """`call` is what the ranks compare, and what `status` shows."""
        self._group, self._call = group, call
        self.member, self.timeout = group._member, group._timeout
        self.monitor = self.member.lifeline
        self.rendezvous_host = self.member.endpoint.numeric_host()

    def all_gather_obj(self, obj: Any, deadline: Deadline) -> list[Any]:
        objects: list[Any] = self._group._gather_everywhere(self._call, obj, deadline)
        return objects

    def private_subgroup(self, deadline: Deadline) -> GroupBootstrap:
        everyone = list(range(self.member.world_size))
        return GroupBootstrap(self._group._derive("subgroup", deadline, everyone), self._call)

    def refusing(self) -> contextlib.AbstractContextManager[None]:
        return self.member.refusing()

    def frame(self, call: str) -> Call:
        return Call(call, self.monitor.label, self.member)

    def store(self) -> Store:
        return self._group.store


def form_over(
    bootstrap: Bootstrap, ip: str, apart: bool, deadline: Deadline
) -> StatelessProcessGroup:
    """A group of `bootstrap`'s ranks, which may be `apart`. Rank 0 serves it, on its `ip`."""
    rank, size = bootstrap.monitor.rank, bootstrap.monitor.world_size
    offer: list[Any] | None = None
    if rank == 0:
        token = secrets.token_bytes(32)
        try:
            ref = server.start(resolve(ip, 0, deadline), token)
            offer = [ip, ref.server.endpoint.port, token]
        except Failure as failure:
            offer = [failure.cause.text]
    offers = bootstrap.all_gather_obj(offer, deadline)
    if len(offers[0]) == 1:
        raise Failure(Cause("rendezvous", f"on rank 0, {offers[0][0]}", [0]))
    host, port, token = offers[0]
    if apart and resolve(host, port, deadline)[0].is_loopback:
        text = (
            "the ranks are on several hosts, and none knows an address of its own that the others "
            "can reach; make the torch group over a TCPStore, or use a StatelessProcessGroup"
        )
        raise Failure(Cause("rendezvous", text, [0]))
    request = join.join_request("", size, rank, deadline, {})
    if rank == 0:
        joined = rendezvous.as_host(ref, request, deadline)
    else:
        joined = rendezvous.by_address(host, port, request, token, deadline)
    address = format_address(host, port)
    return StatelessProcessGroup._of(joined, address, token, deadline.seconds, False)


def join_running_server(
    where: tuple[str, bytes],
    place: tuple[str, int, int],
    deadline: Deadline,
    seconds: float,
    hosts: Sequence[int] = (),
    allow_pickle: bool = False,
) -> StatelessProcessGroup:
    """`join` at an address and token, with a name, world size and rank, and `seconds` as timeout.

    The server is known to have started, so its absence is a `PeerLostError` that blames `hosts`.
    """
    address, token = where
    with Call("join", describe_group(place[0], address)):
        request = join.join_request(*place, Deadline(seconds), {})
        found = resolve(*parse_address(address), deadline), request
        joined = join.enter(lambda: found, token, deadline, hosts, patient=False)
    return StatelessProcessGroup._of(joined, address, token, seconds, allow_pickle)
