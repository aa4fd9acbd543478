"""The thread that ends torch's futures, whose callbacks may wait, and make further calls."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from stateless_pg._core.failure import Cause
from stateless_pg._group import PeerMonitor
from stateless_pg._os.threads import Thread

_JOIN_SECONDS = 10.0


class _CompletionThread(Thread):
    pass


class Completions:
    """It ends with `monitor`'s group, if not before."""

    def __init__(self, monitor: PeerMonitor) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: Thread | None = None
        self._closed = False
        self._monitor = monitor
        monitor.dependents.add(self)

    def prepare(self) -> None:
        """Before `put`, which must not wait for a thread to start."""
        with self._lock:
            if not (self._thread or self._closed):
                self._thread = _CompletionThread(
                    target=self._serve, name="stateless-pg-futures", daemon=True
                )
                self._thread.start()

    def put(self, job: Callable[[], None]) -> None:
        self._queue.put(job)
        if self._closed:  # the thread may have gone, and a future must still end
            self._drain()

    def close(self, cause: Cause, block: bool) -> None:
        self._closed = True
        self._monitor.dependents.discard(self)
        self._queue.put(None)
        # A thread that is inside torch when Python shuts down aborts the process.
        if block and self._thread and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def abort(self, reason: str) -> None:
        """The calls fail, which ends their futures."""

    def check_outputs(self) -> None:
        """Each future has its own error."""

    def _serve(self) -> None:
        while not self._closed:
            if job := self._queue.get():
                job()
                del job
        self._drain()

    def _drain(self) -> None:
        try:
            while True:
                if job := self._queue.get_nowait():
                    job()
        except queue.Empty:
            self._queue.put(None)  # in case this took the one that wakes the thread


def in_callback() -> bool:
    return isinstance(threading.current_thread(), _CompletionThread)
