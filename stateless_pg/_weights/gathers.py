"""Sources that gather shards, by collectives that the trainer's other ranks make too.

Those ranks hear nothing of a failed push. If the sender alone began again, its gathers would pair
with their later ones, and join shards of different tensors or steps with no error. Gathers that
are made before the call, on another thread or by other means than a collective are not seen.
"""

from __future__ import annotations

import collections
import threading
import weakref
from typing import NamedTuple

from stateless_pg._comm import PyNcclCommunicator, live_groups

_ALONE = (
    "the last push failed with a source that gathers from other ranks, and those have not been "
    "told, so gathering again would join shards that do not belong together. Gather first and send "
    "the result, or tell them all by a collective, such as a broadcast on the group that gathers, "
    "and begin again"
)


class _Mark(NamedTuple):
    """Where a group stood when a push failed."""

    calls: int
    gathered: bool


#: Of the last failed push whose source gathered, by owner and device, until the others are told.
_marks: weakref.WeakKeyDictionary[object, dict[str, _Mark]] = weakref.WeakKeyDictionary()
#: The labels of the latest groups on which this process has pushed.
_receivers: collections.deque[str] = collections.deque(maxlen=64)


def note_receivers(comm: PyNcclCommunicator) -> None:
    _receivers.extend(live_groups.labels_of(comm).difference(_receivers.copy()))


class Meter:
    """Finds the collectives that are made inside its `with` blocks, during a push on `comm`."""

    def __init__(self, comm: PyNcclCommunicator | None) -> None:
        # The receivers may be threads of this process.
        own = set(filter(live_groups.names_a_group, live_groups.labels_of(comm) if comm else ()))
        self._groups = [each for each in live_groups.live() if each.label not in own]
        self.gathered: set[object] = set()

    def __enter__(self) -> None:
        self._before = self._read()

    def __exit__(self, *exc_info: object) -> None:
        if (after := self._read()) != self._before:
            moves = zip(self._groups, self._before, after, strict=True)
            moved = [each for each, old, new in moves if old != new]
            own = threading.get_ident()
            self.gathered.update(each.owner for each in moved if each.thread() == own)

    def note_failure(self) -> None:
        _marks.clear()
        for each in self._groups:
            mark = _Mark(each.calls(), each.owner in self.gathered)
            _marks.setdefault(each.owner, {})[each.device] = mark

    def _read(self) -> list[int]:
        return [each.calls() for each in self._groups]


def refuse_a_lone_retry() -> None:
    """Ranks that have agreed to gather again have made a collective to do so.

    One on a group that is new, or akin to the receivers', may be only the sender's recovery with
    those. If all that the source gathered on has ended, the others' gathers have failed.
    """
    marked = [
        (each, mark)
        for each in (live_groups.live() if _marks else ())
        if (mark := _marks.get(each.owner, {}).get(each.device))
    ]
    trainers = max((each.size for each, mark in marked if mark.gathered), default=0)
    told = (
        mark.gathered or (each.size >= trainers and not _may_be_the_receivers(each.label))
        for each, mark in marked
        if each.calls() != mark.calls
    )
    if trainers and not any(told):
        raise ValueError(_ALONE)
    _marks.clear()


def _may_be_the_receivers(label: str) -> bool:
    return any(live_groups.are_family(label, each) for each in _receivers.copy())
