"""Calls that have been enqueued on CUDA streams and are not yet known to have finished.

After each call, its stream writes the call's number to host memory. Unlike events, that tells which
call is the oldest with no object for each, and can be read with no call to CUDA, so the watchdog
cannot disturb a graph capture.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Set
from time import monotonic
from typing import NamedTuple, TypeVar

from stateless_pg._comm.backends.call_counts import EVERYONE
from stateless_pg._comm.cuda import Counter, Gpu
from stateless_pg._core import callers
from stateless_pg._core.callers import Caller
from stateless_pg._os import threads

_MASK = 0xFFFFFFFF
_T = TypeVar("_T")


def pop_left(items: deque[_T], count: int) -> list[_T]:
    """With no Python for each, since all of it is taken from the thread that enqueues calls."""
    return list(itertools.starmap(items.popleft, itertools.repeat((), count)))


class Unfinished(NamedTuple):
    """The oldest such call on a stream."""

    call: str
    peers: Set[int]
    collectives: int
    #: When it was first seen to be the oldest. Time spent behind earlier calls is not its own.
    since: float


class _StreamCalls:
    __slots__ = ("add", "calls", "counter", "enqueued", "finished", "since", "word")

    def __init__(self, counter: Counter) -> None:
        self.counter, self.word = counter, counter.address
        #: As in `Unfinished`, and then the thread that made it, and when.
        self.calls: deque[tuple[str, Set[int], int, Caller, float]] = deque()
        self.add = self.calls.append
        self.enqueued = 0
        self.finished = 0
        self.since: float | None = None


class InFlight:
    """One thread at a time adds. Any may ask."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        #: The call that is being made, the peers that it needs and its thread. Each is a new tuple.
        self.current: tuple[str, frozenset[int], Caller] | None = None
        #: The thread that is making it in the caller's place, if any.
        self.proxy: threads.Thread | None = None
        #: The threads whose graphs may replay its work, which is not followed, each with when.
        self.capturers: dict[Caller, float] = {}
        #: The thread that waits for it to close, which `check_outputs` then tells of any failure.
        self.closer: Caller | None = None
        #: By the stream's handle.
        self.queues: dict[int, _StreamCalls] = {}
        self._asking = threading.Lock()

    def add(self, stream: int, call: str, peers: Set[int], collectives: int) -> int:
        """Returns how many calls on the stream were unfinished at the last look, this included."""
        queue = self.queues.get(stream)
        if queue is None:
            queue = self.queues[stream] = _StreamCalls(self.gpu.new_counter())
        queue.add((call, peers, collectives, callers.current(), monotonic()))
        queue.enqueued += 1
        queue.counter.write(stream, queue.enqueued & _MASK)
        return len(queue.calls)

    def backlog(self, stream: int) -> int:
        self.unfinished()
        return len(self.queues[stream].calls)

    def unfinished(self) -> list[Unfinished]:
        oldest = []
        with self._asking:
            for queue in list(self.queues.values()):
                if done := (queue.counter.read() - queue.finished) & _MASK:
                    # In this order, an interrupt can only leave finished calls looking unfinished.
                    queue.finished += done
                    queue.since = None
                    pop_left(queue.calls, done)
                if queue.calls:
                    queue.since = queue.since or monotonic()
                    oldest.append(Unfinished(*queue.calls[0][:3], queue.since))
        return oldest

    def makers(self) -> list[tuple[Caller, float]]:
        """The thread and the time of every unfinished call."""
        return [call[3:] for call in self._unfinished_calls()]

    def peers(self) -> set[int]:
        """Those that any unfinished call needs."""
        return {peer for call in self._unfinished_calls() for peer in call[1]}

    def needed_peers(self) -> set[int]:
        """The same, with the call that is being made and any graph's replay."""
        current = self.current  # first, as a call is added before this is cleared
        return self.peers().union(current[1] if current else (), [EVERYONE] * bool(self.capturers))

    def _unfinished_calls(self) -> list[tuple[str, Set[int], int, Caller, float]]:
        self.unfinished()
        return [call for queue in list(self.queues.values()) for call in queue.calls.copy()]

    def close(self) -> None:
        self.unfinished()
        for queue in list(self.queues.values()):
            if queue.calls:
                queue.counter.leak()
