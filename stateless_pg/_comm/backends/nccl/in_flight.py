"""Calls that have been enqueued on CUDA streams and are not yet known to have finished.

After each call, its stream writes the call's number to host memory. Unlike events, that tells which
call is the oldest with no object for each, and can be read with no call to CUDA, so the watchdog
cannot disturb a graph capture.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Set
from time import monotonic
from typing import NamedTuple

from stateless_pg._comm.cuda import Counter, Gpu
from stateless_pg._core import callers
from stateless_pg._core.callers import Caller

_MASK = 0xFFFFFFFF


class Unfinished(NamedTuple):
    """The oldest such call on a stream."""

    call: str
    peers: Set[int]
    collectives: int
    #: When it was first seen to be the oldest. Time spent behind earlier calls is not its own.
    since: float


class _Lane:
    def __init__(self, counter: Counter) -> None:
        self.counter = counter
        #: As in `Unfinished`, and then the thread that made it, and when.
        self.calls: deque[tuple[str, Set[int], int, Caller, float]] = deque()
        self.enqueued = 0
        self.finished = 0
        self.since: float | None = None


class Pending:
    """One thread at a time adds. Any may ask."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._lanes: dict[int, _Lane] = {}
        self._asking = threading.Lock()

    def add(self, stream: int, call: str, peers: Set[int], collectives: int) -> int:
        """Returns how many calls on the stream were unfinished at the last look, this included."""
        lane = self._lanes.get(stream)
        if lane is None:
            lane = self._lanes[stream] = _Lane(self._gpu.new_counter())
        lane.calls.append((call, peers, collectives, callers.current(), monotonic()))
        lane.enqueued += 1
        lane.counter.write(stream, lane.enqueued & _MASK)
        return len(lane.calls)

    def backlog(self, stream: int) -> int:
        self.unfinished()
        return len(self._lanes[stream].calls)

    def unfinished(self) -> list[Unfinished]:
        oldest = []
        with self._asking:
            for lane in list(self._lanes.values()):
                for _ in range((lane.counter.read() - lane.finished) & _MASK):
                    lane.calls.popleft()
                    lane.finished += 1
                    lane.since = None
                if lane.calls:
                    lane.since = lane.since or monotonic()
                    oldest.append(Unfinished(*lane.calls[0][:3], lane.since))
        return oldest

    def makers(self) -> list[tuple[Caller, float]]:
        """The thread and the time of every unfinished call."""
        return [call[3:] for call in self._unfinished_calls()]

    def peers(self) -> set[int]:
        """Those that any unfinished call needs."""
        return {peer for call in self._unfinished_calls() for peer in call[1]}

    def _unfinished_calls(self) -> list[tuple[str, Set[int], int, Caller, float]]:
        self.unfinished()
        return [call for lane in list(self._lanes.values()) for call in lane.calls.copy()]

    def close(self) -> None:
        self.unfinished()
        for lane in list(self._lanes.values()):
            if lane.calls:
                lane.counter.leak()
