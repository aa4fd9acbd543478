"""The trainer's ranks, when several push together. Rank 0 alone speaks to the servers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch._C._distributed_c10d import PrefixStore, ProcessGroup, Store
from torch.distributed.distributed_c10d import _get_process_group_store

from stateless_pg._core.deadline import PATIENCE, Deadline
from stateless_pg._core.failure import Cause, Failure, aborted
from stateless_pg._core.text import describe_exception
from stateless_pg._group import GroupBootstrap, StatelessProcessGroup
from stateless_pg._os.address import Endpoint, parse_address, resolve
from stateless_pg.errors import StatelessError

_T = TypeVar("_T")


class Crew:
    """By itself, a trainer of one rank."""

    rank, size = 0, 1

    def lead(self, action: Callable[[], _T]) -> _T:
        """Once all have come, rank 0 acts, and all get its result."""
        return action()

    def fail(self, error: BaseException) -> Cause | None:
        """End the crew. Returns the cause that the ranks agree on, if that is another's."""
        return None

    def check(self) -> None:
        """Raise if another rank has failed."""

    def interrupt(self, reason: str) -> None:
        """From any thread."""

    def own_ends(self) -> list[Endpoint]:
        """This host's address on its way to the other ranks."""
        return []

    def close(self) -> None:
        """Leave the other ranks."""


class GroupCrew(Crew):
    """It has a subgroup of its own, so a failed push does not break the trainer's group."""

    def __init__(self, trainers: StatelessProcessGroup, seconds: float) -> None:
        self.rank, self.size = trainers.rank, trainers.world_size
        self._group = trainers.subgroup(list(range(self.size)), timeout=seconds)
        self._monitor = GroupBootstrap(self._group, "push").monitor
        self._seconds = seconds

    def lead(self, action: Callable[[], _T]) -> _T:
        with self._named():
            self._group.barrier(timeout=self._seconds)
        result: Any = None if self.rank else action()
        with self._named():  # rank 0's own timeout comes first, as it can say more
            told: _T = self._group.broadcast_obj(result, 0, timeout=2 * self._seconds + PATIENCE)
        return told

    def fail(self, error: BaseException) -> Cause | None:
        if not isinstance(error, Failure):
            self.interrupt(describe_exception(error))
            return None
        own = error.cause
        if own.kind == "closed":
            self.interrupt(own.text)
            return None
        if self.rank:  # rank 0 has heard the servers too
            self._monitor.await_cause(3 * PATIENCE)
        # An abort that names no rank would lose its text on the way.
        told = own._replace(ranks=own.ranks or (self.rank,)) if own.kind == "aborted" else own
        stands = self._monitor.fail(told)
        return None if stands.text == own.text else stands

    def check(self) -> None:
        if cause := self._monitor.poll():
            raise Failure(cause)

    def interrupt(self, reason: str) -> None:
        self._monitor.fail(aborted(self.rank, reason), 0)

    def own_ends(self) -> list[Endpoint]:
        with contextlib.suppress(OSError):
            found = resolve(*parse_address(self._group.address), Deadline(self._seconds))
            return [found[0].reachable().source()]
        return []

    def close(self) -> None:
        self._group.close()

    @contextlib.contextmanager
    def _named(self) -> Iterator[None]:
        """So that the error names the user's call."""
        try:
            yield
        except StatelessError:
            self.check()
            raise


class Trainers:
    """The group that the caller gave, from which each connection gets a crew."""

    def __init__(self, given: StatelessProcessGroup | ProcessGroup, seconds: float) -> None:
        self._seconds = seconds
        self._crew = Crew()
        self._owned = isinstance(given, ProcessGroup)
        if isinstance(given, ProcessGroup):  # by its store, so that any backend will do
            store = PrefixStore("stateless_pg/trainers", _store_of(given))
            given = StatelessProcessGroup(given.rank(), given.size(), store, timeout=seconds)
        self._group = given

    def new_crew(self) -> Crew:
        self._crew.close()
        self._crew = GroupCrew(self._group, self._seconds)
        return self._crew

    def close(self) -> None:
        self._crew.close()
        if self._owned:
            self._group.close()


def _store_of(group: ProcessGroup) -> Store:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return _get_process_group_store(group)  # torch 2.8


def size_of(group: object) -> int:
    if isinstance(group, StatelessProcessGroup):
        return group.world_size
    if isinstance(group, ProcessGroup):
        return group.size()
    if group is None:
        return 1
    raise TypeError(
        "group must be the trainer's StatelessProcessGroup or torch ProcessGroup, such as "
        f"torch.distributed.group.WORLD, not {group!r}"
    )
