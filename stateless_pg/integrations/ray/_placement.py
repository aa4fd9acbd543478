"""Creating actors in a placement group, and ending them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorClass
from ray.exceptions import ActorDiedError, PendingCallsLimitExceeded
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg.errors import GroupTimeoutError

#: As `ray.remote` calls them, and as a bundle does.
_RESOURCES = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_SECONDS_TO_DIE = 10.0


class Placement:
    """A bundle for each actor, and the recipe for filling one. It goes with its last actor."""

    def __init__(
        self,
        actor_class: Any,
        count: int,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        strategy: str,
        options: Mapping[str, Any],
    ) -> None:
        if isinstance(actor_class, type):
            actor_class = ray.remote(actor_class)
        if not isinstance(actor_class, ActorClass):
            raise TypeError(
                f"actor_class must be a class, with or without @ray.remote, not {actor_class!r}; "
                "give its options as keywords"
            )
        for name in ("scheduling_strategy", "placement_group", "name", "lifetime"):
            if name in options:
                raise ValueError(f"create() cannot take {name}; make the actors, and wrap them")
        actor_class.options(**options)  # Ray checks them here, before anything is reserved
        declared = {**getattr(actor_class, "_default_options", {}), **options}
        self._options = dict(options)
        if declared.get("num_cpus") is None:
            self._options["num_cpus"] = 1
        self._recipe = actor_class, tuple(args), dict(kwargs)
        self._bundle = _bundle_for(declared | self._options)
        self._count = count
        self._strategy = strategy
        self._occupied: set[int] = set()
        self._group = placement_group([self._bundle] * count, strategy)

    def await_room(self, deadline: Deadline) -> None:
        ready = self._group.ready().future()
        while not concurrent.futures.wait([ready], SLICE).done:
            if deadline.passed():
                free = ray.available_resources()
                raise GroupTimeoutError(
                    f"creating an ActorGroup failed: timed out after {deadline.seconds:g} s: Ray "
                    f"found no room for {self._count} times {self._bundle} with {self._strategy}; "
                    f"free in all are { {name: free.get(name, 0) for name in self._bundle} }",
                    range(self._count),
                )
        ready.result()

    def fill(self, bundle: int) -> Any:
        actor_class, args, kwargs = self._recipe
        where = PlacementGroupSchedulingStrategy(self._group, bundle)
        options = self._options | {"scheduling_strategy": where}
        actor = actor_class.options(**options).remote(*args, **kwargs)
        self._occupied.add(bundle)
        return actor

    def vacate(self, bundle: int) -> None:
        self._occupied.discard(bundle)
        if not self._occupied:
            self.remove()

    def remove(self) -> None:
        """Ray kills whatever is still in it."""
        remove_placement_group(self._group)


@dataclass(eq=False)
class Seat:
    """An actor's place. Groups that derive from one another share it, and so see a replacement."""

    actor: Any
    placement: Placement | None = None
    bundle: int = 0
    terminated: bool = False


def kill(actors: Sequence[Any]) -> None:
    """`ray.kill` only asks, so wait until calls are refused."""
    for actor in actors:
        ray.kill(actor)
    deadline = Deadline(_SECONDS_TO_DIE)
    while actors and not deadline.passed():
        pings = {}
        for actor in actors:
            with contextlib.suppress(PendingCallsLimitExceeded):  # until its calls have failed
                pings[actor.__ray_ready__.remote().future()] = actor
        done = concurrent.futures.wait(pings, deadline.remaining()).done
        dead = {pings[ping] for ping in done if isinstance(ping.exception(), ActorDiedError)}
        actors = [actor for actor in actors if actor not in dead]
        time.sleep(SLICE if actors else 0)


def _bundle_for(options: Mapping[str, Any]) -> dict[str, float]:
    bundle = {name: options.get(option) for option, name in _RESOURCES.items()}
    bundle |= options.get("resources") or {}
    if kind := options.get("accelerator_type"):
        bundle[f"accelerator_type:{kind}"] = 0.001  # how Ray itself asks for one
    if not (needed := {name: amount for name, amount in bundle.items() if amount}):
        raise ValueError("Ray cannot place actors that need nothing; give num_cpus above 0")
    return needed
