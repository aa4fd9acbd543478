"""The threads that could read the output of a failed call, and how to stop one that is about to."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import operator
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from time import monotonic

from stateless_pg._core import callers
from stateless_pg._core.callers import Caller, Told

#: How long a thread must run without the interpreter, at one place, to be taken to wait in CUDA.
_SPIN_SECONDS = 0.2

# A prototype of our own, as the attributes of `ctypes.pythonapi` are shared. It keeps the GIL.
_raise_later = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class Readers:
    def __init__(self, told: Told) -> None:
        #: Any of these can show that a thread knows.
        self.sources = [told]
        #: When each made its first and its last call whose output is in doubt.
        self.first: dict[Caller, float] = {}
        self._last: dict[Caller, float] = {}
        self._learnt: dict[Caller, float] = {}
        #: Those that had to be interrupted.
        self.interrupted: set[Caller] = set()
        #: Where each was when last seen, and since when.
        self._places: dict[Caller, tuple[tuple[int, int], float]] = {}

    def add(self, makers: Iterable[tuple[Caller, float]]) -> None:
        """What a thread left behind when it ended is for the main one to read."""
        living, main = sys._current_frames().keys(), callers.main()
        for maker, when in makers:
            ended = maker.ident not in living or not os.path.exists(maker.folder)
            for thread in (maker, main) if ended and not self.knows(maker, when) else (maker,):
                self.first[thread] = min(when, self.first.get(thread, when))
                self._last[thread] = max(when, self._last.get(thread, when))

    def knows(self, thread: Caller, since: float | None = None) -> bool:
        """Whether it has learnt of a failure since then, or else since the last doubtful call."""
        if since is None:
            since = self._last.get(thread, max(self._last.values(), default=0.0))
        return any(told.get(thread, 0.0) > since for told in self.sources)

    def untold(self) -> set[Caller]:
        living = sys._current_frames().keys()
        threads = [each for each in self._last if each.ident in living and not self.knows(each)]
        return {each for each in threads if os.path.exists(each.folder) or not each.task}

    def made_unawares(self, thread: Caller, when: float) -> bool:
        """Whether a call that `thread` made then may have taken a doubtful output as its input."""
        if not self.first.get(thread, when + 1) <= when:
            return False
        times = [told.get(thread, 0.0) for told in self.sources]
        if later := [each for each in times if each > self._last[thread]]:
            self._learnt.setdefault(thread, min(later))  # a second error would move the time on
        return when < self._learnt.get(thread, when + 1)

    def wait_in_cuda(self, threads: Iterable[Caller]) -> bool:
        """CUDA's waits spin, in one call that has let go of the GIL. Ask again and again."""
        now, frames, spinning = monotonic(), sys._current_frames(), False
        for thread in threads:
            if frame := frames.get(thread.ident):
                place = id(frame), frame.f_lasti
                if self._places.get(thread, (None,))[0] != place or not _is_running(thread):
                    self._places[thread] = place, now
                spinning |= now - self._places[thread][1] >= _SPIN_SECONDS
        return spinning

    def interrupt(self, thread: Caller, error: BaseException) -> None:
        """Raise `error` in it as soon as it runs Python code again, unless it has been told."""
        # CPython takes only a class here, and calls it for the instance.
        carrier = type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
        told = self.sources[0]
        before = told.get(thread)
        if not self.knows(thread):
            # One chain of C calls, so that the thread cannot be told between the test and the blow.
            unchanged = map(operator.eq, map(told.get, [thread]), [before])
            if any(map(_raise_later, itertools.compress([thread.ident], unchanged), [carrier])):
                self.interrupted.add(thread)
            told[thread] = monotonic()


def _is_running(thread: Caller) -> bool:
    with contextlib.suppress(OSError):
        return Path(thread.folder, "stat").read_bytes().rpartition(b") ")[2][:1] == b"R"
    return True
