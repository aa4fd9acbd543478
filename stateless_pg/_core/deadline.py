"""Timeouts as people give them, turned into one absolute deadline a call."""

from __future__ import annotations

import math
import numbers
import os
import threading
from datetime import timedelta
from time import monotonic

Timeout = float | timedelta

#: No wait sleeps longer than this at a stretch, so Ctrl-C and `close` are always seen soon.
SLICE = 0.05
#: How long past a deadline the coordinator has to say who was missing, before it is blamed itself.
GRACE = 0.7
#: How long it has at least, from when this process saw that the deadline had passed.
LEAST_GRACE = 0.25
#: How long a rank that has failed waits to hear whether another's cause came first.
PATIENCE = 0.5
DEFAULT_TIMEOUT = 300.0
_LONGEST_TIMEOUT = 10 * 365 * 86400.0


def to_seconds(timeout: Timeout) -> float:
    if isinstance(timeout, timedelta):
        seconds = timeout.total_seconds()
    elif isinstance(timeout, numbers.Real) and not isinstance(timeout, bool):
        seconds = float(timeout)
    else:
        raise TypeError(f"a timeout is a number of seconds or a timedelta, not {timeout!r}")
    if not seconds >= 0:
        raise ValueError(f"a timeout cannot be {timeout!r}; use math.inf to wait for ever")
    return seconds


def seconds_from_env(name: str, default: float, least: float) -> float:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not least <= seconds <= 86400:
        raise ValueError(f"{name} must be a number of seconds from {least:g} to 86400: {text!r}")
    return seconds


class Deadline:
    __slots__ = ("_seen", "at", "seconds")

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.at = monotonic() + seconds
        self._seen = 0.0

    def passed(self, grace: float = 0.0) -> bool:
        return monotonic() >= self.at + grace

    def out_of_grace(self) -> bool:
        """Whether to blame the server. A process that was itself stopped first gives it a turn."""
        now = monotonic()
        if now < self.at:
            return False
        self._seen = self._seen or now
        return now >= max(self.at + GRACE, self._seen + LEAST_GRACE)

    def overtime(self) -> Deadline:
        """For a step that must be repeated although every rank came in time."""
        later = Deadline(self.seconds)
        later.at = self.at + LEAST_GRACE
        return later

    def remaining(self) -> float:
        return max(0.0, self.at - monotonic())

    def acquire(self, lock: threading.Lock) -> bool:
        return lock.acquire(False) or lock.acquire(
            timeout=min(self.remaining(), threading.TIMEOUT_MAX)
        )


class WatchfulDeadline(Deadline):
    """For a wait that asks it every slice. A long gap then shows that the process was stopped."""

    __slots__ = ("_asked", "_gap", "_woke")

    def __init__(self, deadline: Deadline) -> None:
        super().__init__(deadline.seconds)
        self.at = deadline.at
        self._asked = deadline.at - deadline.seconds if math.isfinite(self.at) else monotonic()
        self._gap = self._woke = 0.0

    def passed(self, grace: float = 0.0) -> bool:
        self._note_gap()
        return super().passed(grace)

    def out_of_grace(self) -> bool:
        self._note_gap()
        return super().out_of_grace()

    def excuse_gap(self) -> None:
        """After a wait that does not ask."""
        self._asked = monotonic()

    def overslept(self) -> float:
        """For how long, if the process has only just woken from most of the time that it had."""
        return self._gap if monotonic() - self._woke < 1.0 else 0.0

    def _note_gap(self) -> None:
        before, self._asked = self._asked, monotonic()
        if self._asked - before >= max(1.0, self.seconds / 2):
            self._gap, self._woke = self._asked - before, self._asked


def for_torch(seconds: float) -> timedelta:
    """torch has no infinite timeout, and takes 0 for "none given"."""
    return timedelta(seconds=min(max(seconds, 0.001), _LONGEST_TIMEOUT))
