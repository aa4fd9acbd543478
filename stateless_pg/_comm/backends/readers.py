"""The threads that could read the output of a failed call, and how to stop one that is about to."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from time import monotonic

#: How long a thread must run without the interpreter, at one place, to be taken to wait in CUDA.
_SPIN_SECONDS = 0.2

# A prototype of our own, as the attributes of `ctypes.pythonapi` are shared. It keeps the GIL.
_raise_later = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class Readers:
    def __init__(self, told: Callable[[], dict[int, float]]) -> None:
        """`told` gives, by thread id, when each learnt of the failure."""
        #: When each made the first call whose output is in doubt.
        self.since: dict[int, float] = {}
        self._told = told
        #: Where each was when last seen, and since when.
        self._places: dict[int, tuple[tuple[int, int], float]] = {}

    def add(self, makers: Iterable[tuple[int, float]]) -> None:
        for thread, when in makers:
            self.since[thread] = min(when, self.since.get(thread, when))

    def untold(self) -> set[int]:
        """What a thread left behind when it ended is for the main one, unless another knows."""
        told, living = self._told(), sys._current_frames().keys()
        threads = self.since.keys() - told.keys()
        if threads - living and not told:
            threads.add(threading.main_thread().ident or 0)
        return threads & living

    def made_unawares(self, thread: int, when: float) -> bool:
        """Whether a call that `thread` made then may have taken a doubtful output as its input."""
        return thread in self.since and self.since[thread] <= when < self._told().get(
            thread, when + 1
        )

    def wait_in_cuda(self, threads: Iterable[int]) -> bool:
        """CUDA's waits spin, in one call that has let go of the GIL. Ask again and again."""
        now, frames, spinning = monotonic(), sys._current_frames(), False
        for thread in frames.keys() & set(threads):
            place = id(frames[thread]), frames[thread].f_lasti
            if self._places.get(thread, (None,))[0] != place or not _is_running(thread):
                self._places[thread] = place, now
            spinning |= now - self._places[thread][1] >= _SPIN_SECONDS
        return spinning

    def interrupt(self, thread: int, error: BaseException) -> None:
        """Raise `error` in it as soon as it runs Python code again, unless it has been told."""
        # CPython takes only a class here, and calls it for the instance.
        carrier = type(type(error).__name__, (type(error),), {"__new__": lambda *_: error})
        told = self._told()
        # One chain of C calls, so that the thread cannot be told between the test and the blow.
        untold = itertools.filterfalse(told.__contains__, [thread])
        any(map(_raise_later, untold, [carrier]))
        told.setdefault(thread, monotonic())


def _is_running(ident: int) -> bool:
    with contextlib.suppress(OSError, StopIteration):
        task = next(each.native_id for each in threading.enumerate() if each.ident == ident)
        return Path(f"/proc/self/task/{task}/stat").read_bytes().rpartition(b") ")[2][:1] == b"R"
    return True
