"""What a communicator needs of whatever its ranks met through."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stateless_pg._core.callers import Told
from stateless_pg._core.deadline import Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.client.member import Dependent
from stateless_pg._group.process_group import StatelessProcessGroup
from stateless_pg._group.protocol.framing import Message

if TYPE_CHECKING:
    from stateless_pg._group.client.lifeline import Lifeline


class NoLifeline:
    """Stands in for a lifeline where there is no coordinator: it knows of this rank's failures."""

    def __init__(self) -> None:
        self.cause: Cause | None = None
        self.lost: Cause | None = None
        self.announced = False
        self.hosts: list[int] = []
        self.left: dict[int, Cause] = {}
        self.retired: dict[int, dict[int, list[int]]] = {}
        self.heard: dict[int, dict[str | int, int]] = {}
        self.told = Told()

    def send(self, message: Message) -> None:
        """There is nobody to tell."""

    def fileno(self) -> int:
        return -1

    def poll(self) -> Cause | None:
        return self.cause

    def wait(self, done: Callable[[], object], until: float) -> bool:
        return bool(done())

    def await_cause(self, seconds: float) -> Cause | None:
        return self.cause

    def fail(self, cause: Cause, patience: float = 0.0) -> Cause:
        self.cause = self.cause or cause
        return self.cause


class Link:
    """Ranks that share only a unique id. It holds no reference that keeps a group alive."""

    def __init__(self, rank: int, world_size: int, label: str) -> None:
        self.rank = rank
        self.world_size = world_size
        self.label = label
        self.line: Lifeline | NoLifeline = NoLifeline()
        #: Those in this set are closed along with the group.
        self.dependents: set[Dependent] = set()

    def departure(self) -> Cause | None:
        """Why something that needs every rank, such as connecting, cannot finish."""
        return self.line.cause or next(iter(self.line.left.values()), None)

    @staticmethod
    def of_group(group: StatelessProcessGroup) -> Link:
        member = group._member
        link = Link(member.rank, member.world_size, member.label)
        link.line, link.dependents = member.lifeline, member.dependents
        return link


#: An all-gather of small plain objects among the ranks of a communicator that is being made.
Exchange = Callable[[Any, Deadline], list[Any]]


def exchange_in(group: StatelessProcessGroup) -> Exchange:
    def exchange(obj: Any, deadline: Deadline) -> list[Any]:
        return group._gather_everywhere("PyNcclCommunicator()", obj, deadline)

    return exchange


def refusal(kind: str, text: str, ranks: list[int]) -> Failure:
    return Failure(Cause(kind, text, ranks))
