"""Which jobs may run now. It touches no thread and no backend.

A job runs in phases, each a list of steps that progress together. A phase starts once its job is
the oldest on each of its lanes, so calls pair up in the order made, and other lanes go on beside
it. A job also waits for every earlier one that writes what it uses, or uses what it writes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

from stateless_pg._comm.background.base import Job
from stateless_pg._comm.plan.steps import Step, lane_of, phases_of


class Entry:
    def __init__(self, job: Job) -> None:
        self.job = job
        #: Those that have yet to end.
        self.phases = deque(phases_of(job.plans))
        self.lanes = {lane for steps in self.phases for lane in _lanes(steps)}
        self.begun = self.running = False
        #: The earlier jobs that share its memory. They are looked for once it is next in line.
        self.rivals: list[Entry] | None = None


class Schedule:
    def __init__(self) -> None:
        self._entries: dict[Entry, None] = {}
        self._lanes: dict[int, deque[Entry]] = {}

    def add(self, job: Job) -> None:
        entry = Entry(job)
        self._entries[entry] = None
        for lane in entry.lanes:
            self._lanes.setdefault(lane, deque()).append(entry)

    def ready(self) -> Iterator[Entry]:
        """Those whose next phase may start. Each is taken to be running from then on."""
        for entry in dict.fromkeys(queue[0] for queue in self._lanes.values()):
            if not entry.running and self._is_next(entry) and not self._has_rivals(entry):
                entry.running = True
                yield entry

    def end_phase(self, entry: Entry) -> bool:
        """Returns whether that was the job's last."""
        entry.running = False
        entry.phases.popleft()
        if entry.phases:
            return False
        del self._entries[entry]
        for lane in entry.lanes:
            self._lanes[lane].popleft()
            if not self._lanes[lane]:
                del self._lanes[lane]
        return True

    def _is_next(self, entry: Entry) -> bool:
        return all(self._lanes[lane][0] is entry for lane in _lanes(entry.phases[0]))

    def _has_rivals(self, entry: Entry) -> bool:
        if entry.rivals is None:
            entry.rivals = []
            for earlier in self._entries:
                if earlier is entry:
                    break
                if earlier.job.footprint.meets(entry.job.footprint):
                    entry.rivals.append(earlier)
        while entry.rivals and entry.rivals[-1] not in self._entries:
            entry.rivals.pop()
        return bool(entry.rivals)


def _lanes(steps: Sequence[Step]) -> set[int]:
    return {lane_of(step.name, step.peer) for step in steps}
