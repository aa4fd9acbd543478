"""Forming a group from a name alone.

Whichever rank comes first opens a *lobby*: a server, with a named actor that points to it. The
lobby's coordinator notices deaths, clashes and the deadline as it does for any group. Once all are
there they move to a server in rank 0, so that the host does not depend on who came first.
The lobby closes before any rank returns, and whoever finds it closed starts again.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import time
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorAlreadyExistsError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stateless_pg._comm import Device, PyNcclCommunicator
from stateless_pg._core import arguments
from stateless_pg._core.deadline import GRACE, SLICE, Deadline, Timeout, to_seconds
from stateless_pg._group import StatelessProcessGroup, join_running_server
from stateless_pg.errors import GroupTimeoutError, PeerLostError
from stateless_pg.integrations.ray import _node, _server
from stateless_pg.integrations.ray._server import Place, ServerAddress

#: One for the whole cluster, so that ranks meet whatever their own namespaces are.
NAMESPACE = "stateless_pg"
#: The least and the most that ranks get to move, once all have met.
_SECONDS_TO_MOVE = 5.0, 30.0


def create_nccl_communicator_in_ray(
    rank: int,
    world_size: int,
    group_name: str,
    max_retries: int = 100,
    interval_s: float = 5,
    *,
    device: Device | None = None,
    timeout: Timeout = 300,
) -> PyNcclCommunicator:
    """A communicator over `create_process_group_in_ray`'s group. Destroying it closes the group.

    `device` defaults to the GPU that Ray gave this actor or task, and without one to the CPU.
    """
    _node.require_ray()
    chosen = _node.choose_device(device)
    group = create_process_group_in_ray(
        rank, world_size, group_name, max_retries, interval_s, timeout=timeout
    )
    return _server.communicator_owning(group, chosen)


def create_process_group_in_ray(
    rank: int,
    world_size: int,
    group_name: str,
    max_retries: int = 100,
    interval_s: float = 5,
    *,
    timeout: Timeout = 300,
    allow_pickle: bool = False,
) -> StatelessProcessGroup:
    """Meet the other ranks that give `group_name`, anywhere in this Ray cluster.

    It returns as soon as all are there, or raises after `max_retries * interval_s` seconds.
    `timeout` is the default for the group's later calls.
    """
    size = arguments.world_size(world_size)
    place = Place(arguments.group_name(group_name), size, arguments.rank(rank, size))
    if (retries := arguments.integer(max_retries, "max_retries")) < 1:
        raise ValueError(f"max_retries must be at least 1, not {retries}")
    deadline, seconds = Deadline(retries * to_seconds(interval_s)), to_seconds(timeout)
    _node.require_ray()
    return meet(f"group/{place.name}", place, deadline, seconds, allow_pickle)


def meet(
    key: str, place: Place, deadline: Deadline, seconds: float, allow_pickle: bool = False
) -> StatelessProcessGroup:
    """`key` is the named actor's name."""
    with contextlib.ExitStack() as on_failure:
        server_address = None
        if place.rank == 0:
            server, server_address = _server.open_server()
            on_failure.enter_context(server)
            # Dropped, it lasts as long as its groups. A traceback could keep this frame for longer.
            del server
        if server_address is None or place.world_size > 1:
            server_address = _hear_from_rank_zero(key, place, server_address, deadline)
        group = join_running_server(
            server_address,
            place,
            _time_to_move(deadline),
            seconds,
            hosts=(0,),
            allow_pickle=allow_pickle,
        )
        on_failure.pop_all()
    return group


def _hear_from_rank_zero(
    key: str, place: Place, own: ServerAddress | None, deadline: Deadline
) -> ServerAddress:
    pause = 0.002
    while True:
        with contextlib.ExitStack() as hosting:
            if met := _enter_lobby(key, place, deadline, hosting):
                with met:
                    seconds = _time_to_move(deadline).seconds
                    server_address = ServerAddress(
                        *met.broadcast_obj(own and tuple(own), 0, timeout=seconds)
                    )
                    met.barrier(seconds)  # all have read it, so the lobby may close
                return server_address
        if deadline.passed():
            raise GroupTimeoutError(
                f'join on group "{place.name}" failed: timed out after {deadline.seconds:g} s: '
                f"another rank has come, but rank {place.rank} could not reach it through the Ray "
                f'actor "{key}"; allow Ray time to start an actor, and check the nodes\' firewalls',
                [rank for rank in range(place.world_size) if rank != place.rank],
            )
        time.sleep(pause)  # only while Ray clears away the actor of a lobby that has closed
        pause = min(2 * pause, SLICE)


def _enter_lobby(
    key: str, place: Place, deadline: Deadline, hosting: contextlib.ExitStack
) -> StatelessProcessGroup | None:
    """None means: look again. What this rank opens goes on `hosting`."""
    if address_actor := find_address_actor(key):
        if not (lobby := read_lobby(address_actor, deadline)):
            return None
    else:
        server, server_address = _server.open_server()
        hosting.enter_context(server)
        lobby = Lobby(server_address, place.rank)
        if not (address_actor := start_address_actor(key, lobby)):
            return None
        hosting.callback(ray.kill, address_actor)
    try:
        return join_running_server(lobby.server_address, place, deadline, deadline.seconds)
    except PeerLostError as error:
        if _server.server_was_lost(error) and lobby.opener not in error.ranks:
            return None  # its opener had left it, so it belonged to an earlier meeting
        raise


def _time_to_move(deadline: Deadline) -> Deadline:
    least, most = _SECONDS_TO_MOVE
    return Deadline(min(max(deadline.remaining(), least), most))


class Lobby(NamedTuple):
    server_address: ServerAddress
    #: The rank that opened it.
    opener: int


@functools.cache
def _actor_class() -> Any:
    # A local class is pickled by value, so its process need not import this package, nor torch.
    class StatelessPgAddressActor:
        def __init__(self, address: str, token: bytes, opener: int) -> None:
            self._fields = address, token, opener

        def read(self) -> tuple[str, bytes, int]:
            return self._fields

    return ray.remote(num_cpus=0, max_restarts=0)(StatelessPgAddressActor)


def find_address_actor(name: str) -> Any | None:
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def start_address_actor(name: str, lobby: Lobby) -> Any | None:
    """None if another process was quicker. Ray ends the actor if this process dies."""
    here = NodeAffinitySchedulingStrategy(_node.node_id(), soft=False)
    named = _actor_class().options(
        name=name, namespace=NAMESPACE, lifetime="non_detached", scheduling_strategy=here
    )
    try:
        return named.remote(*lobby.server_address, lobby.opener)
    except ActorAlreadyExistsError:
        return None


def read_lobby(address_actor: Any, deadline: Deadline) -> Lobby | None:
    """None if it has been taken down, or does not answer. A late answer is still worth having:
    the lobby can say which ranks are missing.
    """
    answer = address_actor.read.remote().future()  # `ray.get` would warn in an async actor
    while not concurrent.futures.wait([answer], SLICE).done:
        if deadline.passed(GRACE):
            return None
    try:
        address, token, opener = answer.result()
    except RayActorError:
        return None
    return Lobby(ServerAddress(address, token), opener)
