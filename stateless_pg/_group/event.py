"""An event that Ctrl-C cannot jam.

`threading.Event` takes a lock in Python code. If a signal's handler raises just then, the lock
stays taken, and whoever sets the event blocks for ever. This one shares no lock.
An interrupted `set` can still leave a waiter to its timeout.
"""

from __future__ import annotations

import threading


class Event:
    def __init__(self) -> None:
        self._is_set = False
        self._sleepers: set[threading.Lock] = set()

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        while self._sleepers:
            try:
                sleeper = self._sleepers.pop()
            except KeyError:  # the last one has just left
                return
            sleeper.release()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, seconds: float | None) -> bool:
        """Whether it is set. After a `clear`, an earlier `set` may still end the wait early."""
        if not self._is_set:
            sleeper = threading.Lock()
            sleeper.acquire()
            try:
                self._sleepers.add(sleeper)
                if not self._is_set:
                    sleeper.acquire(timeout=-1 if seconds is None else max(0.0, seconds))
            finally:
                self._sleepers.discard(sleeper)
        return self._is_set
