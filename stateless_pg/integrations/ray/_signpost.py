"""The named actor that tells later ranks where the first one is waiting."""

from __future__ import annotations

import concurrent.futures
import functools
from typing import Any, NamedTuple

import ray
from ray.exceptions import ActorAlreadyExistsError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stateless_pg._group.deadline import GRACE, SLICE, Deadline
from stateless_pg.integrations.ray import _node
from stateless_pg.integrations.ray._venue import Venue

#: One for the whole cluster, so that ranks meet whatever their own namespaces are.
NAMESPACE = "stateless_pg"


class Lobby(NamedTuple):
    venue: Venue
    #: The rank that opened it.
    opener: int


@functools.cache
def _actor_class() -> Any:
    # A local class is pickled by value, so its process need not import this package, nor torch.
    class StatelessPgSignpost:
        def __init__(self, address: str, token: bytes, opener: int) -> None:
            self._fields = address, token, opener

        def read(self) -> tuple[str, bytes, int]:
            return self._fields

    return ray.remote(num_cpus=0, max_restarts=0)(StatelessPgSignpost)


def find(name: str) -> Any | None:
    try:
        return ray.get_actor(name, namespace=NAMESPACE)
    except ValueError:
        return None


def put_up(name: str, lobby: Lobby) -> Any | None:
    """None if another process was quicker. Ray ends the actor if this process dies."""
    here = NodeAffinitySchedulingStrategy(_node.node_id(), soft=False)
    named = _actor_class().options(
        name=name, namespace=NAMESPACE, lifetime="non_detached", scheduling_strategy=here
    )
    try:
        return named.remote(*lobby.venue, lobby.opener)
    except ActorAlreadyExistsError:
        return None


def read(signpost: Any, deadline: Deadline) -> Lobby | None:
    """None if it has been taken down, or does not answer. A late answer is still worth having:
    the lobby can say which ranks are missing.
    """
    answer = signpost.read.remote().future()  # `ray.get` would print a warning in an async actor
    while not concurrent.futures.wait([answer], SLICE).done:
        if deadline.passed(GRACE):
            return None
    try:
        address, token, opener = answer.result()
    except RayActorError:
        return None
    return Lobby(Venue(address, token), opener)


def take_down(signpost: Any) -> None:
    ray.kill(signpost)
