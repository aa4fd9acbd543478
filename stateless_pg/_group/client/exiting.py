"""The order in which an exiting process leaves its groups.

Leaving waits for asynchronous calls. Meanwhile the peers in other groups must hear of the exit, as
those calls may be waiting for the very same processes.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol, runtime_checkable

from stateless_pg._core.callers import Told
from stateless_pg._core.deadline import SLICE
from stateless_pg._core.failure import EXITING, Cause
from stateless_pg._group.protocol.messages import EXITED
from stateless_pg._work import Task


@runtime_checkable
class WindsUp(Protocol):
    def wind_up(self) -> Sequence[Task]:
        """It is about to close. These are the calls that it would wait for. Each has a deadline."""


class Leaver(WindsUp, Protocol):
    told: Told

    @property
    def cause(self) -> Cause | None: ...

    def close(self, block: bool, how: str, cause: Cause) -> None: ...


def leave_as_they_finish(members: Iterable[Leaver]) -> None:
    """Until only one group is left, with those derived from it, which its calls may be using."""
    families: defaultdict[int, dict[Leaver, Sequence[Task]]] = defaultdict(dict)
    for member in members:
        families[id(member.told)][member] = member.wind_up()
    while len(families) > 1:
        finished = [key for key, family in families.items() if _has_finished(family)]
        for key in finished:
            for member in families.pop(key):
                member.close(True, EXITED, EXITING)
        if not finished:
            time.sleep(SLICE / 10)


def _has_finished(family: dict[Leaver, Sequence[Task]]) -> bool:
    return all(
        member.cause or all(task.poll() for task in reversed(tasks))
        for member, tasks in family.items()
    )
