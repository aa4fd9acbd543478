"""`ActorGroup`: the driver's view of actors as ranks."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, overload

import ray
from ray.actor import ActorHandle

from stateless_pg._comm import Device, parse_device
from stateless_pg._core import arguments
from stateless_pg._core.deadline import Deadline, Timeout, to_seconds
from stateless_pg.errors import AbortedError, ClosedError, StatelessError
from stateless_pg.integrations.ray import (
    _abort_on_error,
    _calls,
    _groups_in_actor,
    _groups_in_driver,
    _node,
    _placement,
)
from stateless_pg.integrations.ray._abort_on_error import Method, Traits, keeps_order
from stateless_pg.integrations.ray._calls import GroupCall
from stateless_pg.integrations.ray._placement import Placement, Seat
from stateless_pg.integrations.ray._server import Place

_LEAST_SECONDS_TO_JOIN = 5.0


class ActorGroup(Sequence[Any]):
    """Ray actors of any classes, in rank order: `group[rank]` is one, and a slice is a group.

    `timeout` bounds the group's own operations, and is the default for its communicators. Calls
    of the actors' methods have no deadline.
    """

    def __init__(self, actors: Iterable[Any], *, timeout: Timeout = 300) -> None:
        self._seconds = to_seconds(timeout)
        self._seats: list[Seat] = [Seat(actor) for actor in _checked(actors)]
        if isinstance(actors, ActorGroup):  # so that its placement group is not forgotten
            self._seats = actors._seats  # noqa: SLF001

    @classmethod
    def create(
        cls,
        actor_class: Any,
        world_size: int,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        strategy: str = "PACK",
        timeout: Timeout = 300,
        **options: Any,
    ) -> ActorGroup:
        """Start `actor_class(*args, **kwargs)` for each rank, in a new placement group.

        `options` are Ray's for each actor, such as `num_gpus`. It returns once all are
        constructed. If that fails, nothing is left.
        """
        size, deadline = arguments.world_size(world_size), Deadline(to_seconds(timeout))
        _node.require_ray()
        with contextlib.ExitStack() as on_failure:
            placement = Placement(actor_class, size, args, kwargs or {}, strategy, options)
            on_failure.callback(placement.remove)
            placement.await_room(deadline)
            actors: list[Any] = []
            on_failure.callback(_placement.kill, actors)
            actors.extend(placement.fill(rank) for rank in range(size))
            _await_start("create", dict(enumerate(actors)), deadline)
            on_failure.pop_all()
        group = cls(actors, timeout=timeout)
        group._seats = [Seat(actor, placement, rank) for rank, actor in enumerate(actors)]
        return group

    def __len__(self) -> int:
        return len(self._seats)

    @overload
    def __getitem__(self, rank: int) -> Any: ...
    @overload
    def __getitem__(self, rank: slice) -> ActorGroup: ...
    def __getitem__(self, rank: int | slice) -> Any:
        if isinstance(rank, slice):
            return self._of_ranks(range(len(self))[rank])
        return self._seats[rank].actor

    def __add__(self, other: ActorGroup) -> ActorGroup:
        """One group of both, ranked as `connect` would rank them."""
        if not isinstance(other, ActorGroup):
            return NotImplemented
        return self._of_seats(self._seats + other._seats)

    def call(self, method: Method, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call `method` on every actor at once, and return the results in rank order.

        `method` is a name, or a function that takes the actor's instance first. If an actor raises,
        its connected groups are aborted and this raises `AbortedError`. A death is `PeerLostError`.
        """
        return _calls.start(method, self._by_rank(), args, kwargs).result(Deadline(math.inf))

    def call_rank(self, rank: int, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`call` on one rank."""
        rank = arguments.rank(rank, len(self))
        started = _calls.start(method, self._by_rank([rank]), args, kwargs)
        return started.result(Deadline(math.inf))[0]

    def submit(self, method: Method, /, *args: Any, **kwargs: Any) -> Future[list[Any]]:
        """`call` without waiting. A failure ends the others' waits even if nobody asks for it."""
        return _calls.start(method, self._by_rank(), args, kwargs).future

    def ordered(self, reverse: bool = False) -> ActorGroup:
        """The same actors, ranked by their node's address and then by their GPU."""
        locations, addresses = self._ask("ordered", _node.locate), _node.addresses()
        keys = [_node.sort_key(location, addresses) for location in locations]
        ranks = sorted(range(len(self)), key=keys.__getitem__)
        return self._of_ranks(ranks[::-1] if reverse else ranks)

    def group_by(self, key: Method) -> dict[Hashable, ActorGroup]:
        """A group for each value that `call(key)` returns. Ranks keep their order."""
        ranks: dict[Hashable, list[int]] = {}
        for rank, value in enumerate(self.call(key)):
            ranks.setdefault(value, []).append(rank)
        return {value: self._of_ranks(each) for value, each in ranks.items()}

    def set_torch_env(self) -> None:
        """Set the variables that `torch.distributed.init_process_group` reads, in each actor."""
        locations = self._ask("set_torch_env", _node.locate)
        [port] = _calls.ask(
            "set_torch_env", self._by_rank([0]), _node.reserve_port, Deadline(self._seconds)
        )
        variables = _node.torch_variables(locations, port)
        self._ask("set_torch_env", _node.export, lambda rank: [variables[rank]])

    def set_numa_affinity(self) -> list[Any]:
        """Pin each actor near its GPU. Returns each one's report, or None where it has no GPU."""
        return self._ask("set_numa_affinity", _node.pin)

    def connect(
        self,
        name: str,
        *others: Iterable[Any],
        device: Device | None = None,
        timeout: Timeout | None = None,
    ) -> list[int]:
        """Join these actors, followed by each of `others`, into the group `name`.

        Returns the first rank of each collection, starting with this one's 0. An actor gets its
        communicator from `get_communicator(name)`: by default on its GPU, or else on the CPU.
        """
        name = arguments.group_name(name)
        parts = [self, *map(ActorGroup, others)]
        seconds = self._seconds if timeout is None else to_seconds(timeout)
        if device is not None and device != "cuda":  # which would start CUDA in the driver
            parse_device(device)
        everyone = sum(parts[1:], self[:])
        actors = callable_actors(everyone)
        size = arguments.world_size(len(actors))
        call, deadline = f"connect({name!r})", Deadline(seconds)
        connection = _groups_in_driver.Connection(name, everyone)
        try:
            # A roll call first: once all are waiting for one, the driver cannot tell which it is.
            methods = _calls.ask(call, actors, _abort_on_error.survey, deadline)
            connection.methods = dict(zip(everyone, methods, strict=True))
            in_order = [
                all(keeps_order(actor, each) for each in [Traits(), *traits.values()])
                for actor, traits in connection.methods.items()
            ]
            where = connection.server_address
            limit = Deadline(max(deadline.remaining(), _LEAST_SECONDS_TO_JOIN))

            def args_of(rank: int) -> list[Any]:
                return [where, Place(name, size, rank), device, seconds, in_order[rank]]

            _calls.ask(call, actors, _groups_in_actor.join, limit, args_of)
        except BaseException as error:
            _groups_in_driver.end([connection], patience=0)
            if isinstance(error, AbortedError) and error.__cause__:
                own = _abort_on_error.original(error.__cause__)
                if isinstance(own, StatelessError):
                    raise own from None
            raise
        connection.start_numbering()
        return list(itertools.accumulate(map(len, parts[:-1]), initial=0))

    def disconnect(self, name: str | None = None) -> None:
        """Destroy the group `name`, or all groups, that any of these actors is in.

        It goes for all of its members, and a call that still waits in it fails.
        """
        _groups_in_driver.end(
            c for c in _groups_in_driver.involving(self) if name in (None, c.name)
        )

    def replace(self, rank: int, actor: Any = None) -> None:
        """Disconnect `rank`'s groups, kill its actor, and put `actor` in its place.

        In a group that `create` made, the default is a new actor, made as the old one was.
        """
        rank = arguments.rank(rank, len(self))
        seat, old = self._seats[rank], self._by_rank([rank])[rank]
        if actor is not None:
            _checked([*self, actor])
        elif seat.placement is None:
            raise ValueError("create() did not make this actor, so pass its replacement")
        _groups_in_driver.end(_groups_in_driver.involving([old]))
        _placement.kill([old])
        if actor is None and seat.placement:
            actor = seat.placement.fill(seat.bundle)
        seat.actor = actor
        _await_start("replace", {rank: actor}, Deadline(self._seconds))

    def terminate(self) -> None:
        """Disconnect and kill the actors. A placement group of `create`'s goes with its last."""
        seats = [seat for seat in self._seats if not seat.terminated]
        actors = [seat.actor for seat in seats]
        _groups_in_driver.end(_groups_in_driver.involving(actors))
        if ray.is_initialized():
            _placement.kill(actors)
            for seat in seats:
                if seat.placement:
                    seat.placement.vacate(seat.bundle)
        for seat in seats:
            seat.terminated = True

    def __enter__(self) -> ActorGroup:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.terminate()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an ActorGroup stays in the process that made it; pass list(group)")

    def __repr__(self) -> str:
        return f"<ActorGroup of {len(self)}>"

    def _of_ranks(self, ranks: Sequence[int]) -> ActorGroup:
        return self._of_seats([self._seats[rank] for rank in ranks])

    def _of_seats(self, seats: list[Seat]) -> ActorGroup:
        group = ActorGroup([seat.actor for seat in seats], timeout=self._seconds)
        group._seats = seats
        return group

    def _by_rank(self, ranks: Iterable[int] | None = None) -> dict[int, Any]:
        """The actors, which must be fit to call."""
        seats = {rank: self._seats[rank] for rank in ranks or range(len(self))}
        if gone := [rank for rank, seat in seats.items() if seat.terminated]:
            raise ClosedError("this ActorGroup's actors were terminated; make a new one", gone)
        _node.require_ray()
        return {rank: seat.actor for rank, seat in seats.items()}

    def _ask(self, name: str, function: Callable[..., Any], *args_of: Any) -> list[Any]:
        return _calls.ask(name, self._by_rank(), function, Deadline(self._seconds), *args_of)


def callable_actors(group: ActorGroup) -> dict[int, Any]:
    return group._by_rank()  # noqa: SLF001


def _checked(actors: Iterable[Any]) -> list[Any]:
    if isinstance(actors, ActorHandle):
        raise TypeError("give a list of actors, even for one")
    listed = list(actors)
    for actor in listed:
        if not isinstance(actor, ActorHandle):
            raise TypeError(f"each actor must be a Ray actor handle, not {actor!r}")
    if not listed:
        raise ValueError("a group needs at least one actor")
    if len(set(listed)) < len(listed):
        raise ValueError("an actor is listed twice, but can have only one rank in a group")
    return listed


def _await_start(name: str, actors: Mapping[int, Any], deadline: Deadline) -> None:
    refs = [actor.__ray_ready__.remote() for actor in actors.values()]
    GroupCall(name, actors, refs).result(deadline)
