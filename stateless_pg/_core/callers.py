"""The threads that call the package, and which of them have learnt of a failure."""

from __future__ import annotations

import os
import threading
from time import monotonic
from typing import NamedTuple


class Caller(NamedTuple):
    """Python gives an ended thread's id to the next at once, and the kernel does not."""

    ident: int
    #: The kernel's id, or 0 for the main thread.
    task: int

    @property
    def folder(self) -> str:
        return f"/proc/self/task/{self.task or os.getpid()}"


_own = threading.local()


def main() -> Caller:
    return Caller(threading.main_thread().ident or 0, 0)


def current() -> Caller:
    try:
        caller: Caller = _own.caller
    except AttributeError:
        ident = threading.get_ident()
        caller = main() if ident == main().ident else Caller(ident, threading.get_native_id())
        _own.caller = caller
    return caller


class Told(dict[Caller, float]):
    """When each thread last learnt of a failure. A group shares one with those derived from it."""

    def note(self) -> None:
        """This thread has caused a failure, is recovering from one, or is about to hear of one."""
        self[current()] = monotonic()


os.register_at_fork(after_in_child=lambda: vars(_own).clear())
