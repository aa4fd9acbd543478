"""The thread that ends torch's futures, whose callbacks may wait, and make further calls."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from stateless_pg._core.deadline import GRACE, SLICE, Deadline
from stateless_pg._core.failure import Cause
from stateless_pg._group import PeerMonitor
from stateless_pg._os.threads import Event, Thread

_JOIN_SECONDS = 10.0
_LONGEST_SLEEP = 3600.0
#: So that a callback's own call times out first, and names the rank that is late.
_MARGIN = 2 * GRACE


class _CompletionThread(Thread):
    pass


class Completions:
    """It ends with `monitor`'s group, if not before."""

    def __init__(self, monitor: PeerMonitor, seconds: float) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[Thread] = []
        #: That of the job that is running.
        self._deadline: Deadline | None = None
        self._served = Event()
        self._closed = False
        self._monitor, self._seconds = monitor, seconds
        monitor.dependents.add(self)

    def prepare(self) -> None:
        """Before `put`, which must not wait for a thread to start."""
        with self._lock:
            if not (self._threads or self._closed):
                self._start(self._serve)
                self._start(self._watch)

    def put(self, job: Callable[[], None]) -> None:
        self._queue.put(job)
        if self._closed:  # the thread may have gone, and a future must still end
            self._drain()

    def close(self, cause: Cause, block: bool) -> None:
        self._closed = True
        self._monitor.dependents.discard(self)
        self._queue.put(None)
        # A thread that is inside torch when Python shuts down aborts the process.
        if block and threading.current_thread() not in self._threads:
            patience = Deadline(_JOIN_SECONDS)
            for thread in self._threads:
                thread.join(patience.remaining())

    def abort(self, reason: str) -> None:
        """The calls fail, which ends their futures."""

    def check_outputs(self) -> None:
        """Each future has its own error."""

    def _start(self, target: Callable[[], None]) -> None:
        thread = _CompletionThread(target=target, name="stateless-pg-futures", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve(self) -> None:
        try:
            while not self._closed:
                if job := self._queue.get():
                    self._deadline = Deadline(self._seconds + _MARGIN)
                    job()
                    self._deadline = None
                    del job
            self._deadline = Deadline(self._seconds + _MARGIN)
            self._drain()
        finally:
            self._served.set()

    def _watch(self) -> None:
        """A callback may be waiting for a future that is behind it in the queue.

        Only in a broken group can that one safely overtake it, as both may make collectives.
        """
        pause = self._seconds
        while not self._served.wait(min(max(pause, SLICE), _LONGEST_SLEEP)):
            deadline = self._deadline
            pause = deadline.remaining() if deadline else self._seconds
            if not pause and (job := self._next()):
                text = (
                    f"on rank {self._monitor.rank}, a future's callback has held up the later "
                    f"futures for {self._seconds:g} s; if it waits for one of them, "
                    "combine them with torch.futures.collect_all"
                )
                self._monitor.fail(Cause("timeout", text, [self._monitor.rank]), 0)
                self._start(job)
                del job

    def _drain(self) -> None:
        while job := self._next():
            job()

    def _next(self) -> Callable[[], None] | None:
        try:
            while not (job := self._queue.get_nowait()):
                pass
        except queue.Empty:
            self._queue.put(None)  # in case this took the one that wakes the thread
            return None
        return job


def in_callback() -> bool:
    return isinstance(threading.current_thread(), _CompletionThread)
