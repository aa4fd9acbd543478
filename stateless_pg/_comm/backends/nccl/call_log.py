"""Has the coordinator compare the ranks' calls after they are made, as NCCL compares nothing.

A call only adds a line here. The watchdog sends the lines off, and the coordinator answers with how
many calls of each lane all ranks have made alike, or breaks the group.
"""

from __future__ import annotations

import functools
import itertools
import operator
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from time import monotonic

from stateless_pg._comm.backends.call_counts import EVERYONE, CallCounts
from stateless_pg._comm.backends.nccl.in_flight import pop_left
from stateless_pg._comm.plan.steps import COLLECTIVES, Facts, Plan, describe, lane_of
from stateless_pg._core import callers
from stateless_pg._core.callers import Caller
from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group import PeerMonitor

#: So many descriptions fit in a frame, however long.
_MOST_AT_ONCE = 2048
_ALL_BUT_THE_TIME = operator.itemgetter(0, 1, 3)
_AWAITED_SECONDS = 2.0
#: Peers that synchronize too have reported their calls within this time.
_ASK_AFTER_SECONDS = 0.003


class CallLog:
    def __init__(self, monitor: PeerMonitor, comm_id: int, call_counts: CallCounts) -> None:
        self._monitor = monitor
        self._call_counts = call_counts
        self._comm_id = comm_id
        self._news = monitor.news_of(comm_id)
        #: Each call's facts, thread and time, and `exchanges` as it then was.
        self.unsent: deque[tuple[Facts, Caller, float, int]] = deque()
        #: How many collectives that are made of transfers there have been.
        self.exchanges = 0
        self._awaited = Deadline(0.0)
        self._sending = threading.Lock()
        self._sent: Counter[int] = Counter()
        #: For each lane and thread, the count that covers that thread's calls, and the last's time.
        self._latest: dict[tuple[int, Caller], tuple[int, float]] = {}

    def add(self, facts: Facts) -> None:
        self.unsent.append((facts, callers.current(), monotonic(), self.exchanges))

    def add_plan(self, plan: Plan) -> None:
        if not plan.composite:
            self.add(plan.steps[0].facts)
            return
        self.add(plan.comparison().facts)
        # These share NCCL's queues with the caller's transfers, so no pair may straddle one.
        self.exchanges += plan.steps[0].name in ("send", "recv")
        if plan.uneven:
            for step in plan.steps:
                self.add(step.facts)

    def publish(self) -> None:
        if not self._sending.acquire(timeout=10 * SLICE):
            return
        try:
            while self.unsent:
                self._publish_some()
        finally:
            self._sending.release()

    def counts(self) -> dict[int, int]:
        """How many calls each lane has had."""
        self.publish()
        return dict(self._sent)

    def confirm(
        self,
        counts: Mapping[int, int],
        call: str,
        deadline: Deadline,
        failure: Callable[[], Cause | None],
    ) -> None:
        """Wait until every rank is known to have made the same calls as those counted."""
        monitor = self._monitor

        def done() -> object:
            return not self._unconfirmed(counts) or monitor.cause

        while self._unconfirmed(counts):
            if not monitor.wait(done, monotonic() + _ASK_AFTER_SECONDS):
                monitor.say(self._comm_id, "asking")  # those behind then report promptly
                monitor.wait(done, monotonic() + SLICE)
            if peers := self._unconfirmed(counts):
                if cause := failure() or self._call_counts.peer_failure(peers) or monitor.cause:
                    raise Failure(cause)
                if deadline.passed():
                    raise Failure(self._call_counts.overdue(call, deadline.seconds, peers))

    def is_awaited(self) -> bool:
        if "asked" in self._news.words:
            self._news.words.discard("asked")
            self._awaited = Deadline(_AWAITED_SECONDS)
        return not self._awaited.passed()

    def doubtful_threads(self) -> list[tuple[Caller, float]]:
        """Those that made a call which has not been confirmed, and when they last did."""
        self.publish()
        return [
            (thread, when)
            for (lane, thread), (count, when) in self._latest.copy().items()
            if self._news.agreed.get(lane, 0) < count
        ]

    def _unconfirmed(self, counts: Mapping[int, int]) -> set[int]:
        """The peers, as `CallCounts` names them, that have yet to be heard to match those calls."""
        behind = (lane for lane, count in counts.items() if self._news.agreed.get(lane, 0) < count)
        return {EVERYONE if lane == COLLECTIVES else lane // 2 for lane in behind}

    def _publish_some(self) -> None:
        lanes: defaultdict[int, list[str]] = defaultdict(list)
        lines = pop_left(self.unsent, min(len(self.unsent), _MOST_AT_ONCE))
        # This holds the GIL against the caller, so a run of equal calls is dealt with at once.
        for (facts, thread, exchanges), alike in itertools.groupby(lines, _ALL_BUT_THE_TIME):
            run, lane = list(alike), lane_of(facts[0], facts[4])
            if lane != COLLECTIVES and facts[4] == self._monitor.rank:
                continue
            lanes[lane] += [_words(facts, exchanges * (lane != COLLECTIVES))] * len(run)
            self._sent[lane] += len(run)
            self._latest[lane, thread] = self._sent[lane], run[-1][2]
        for lane, calls in lanes.items():
            self._monitor.report_calls(self._comm_id, lane, calls)


@functools.lru_cache(maxsize=4096)
def _words(facts: Facts, exchanges: int) -> str:
    """The two ends of a transfer must come to the same."""
    if facts[0] not in ("send", "recv"):
        return describe(facts)
    text = describe(("send or recv", *facts[1:]))
    return f"{text} after {exchanges} of gather, scatter and all_to_all" if exchanges else text
