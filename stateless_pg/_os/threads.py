"""The package's threads, whose exits are kept apart from forks.

When Python counts a thread as ended, the C library has yet to free what it held, under locks that
a fork does not reset. A child that inherits the resolver's lock hangs in every name look-up.

An exit and a fork each announce themselves and then look for the other, and the exit gives way.
There is no lock and no wait is endless, as a signal handler or a finaliser can run in the middle
of either, and may join a thread.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from stateless_pg._core.deadline import SLICE, Deadline

#: The longest that either waits for the other. An exit takes microseconds of CPU.
_PATIENCE_SECONDS = 2.0
_NAP_SECONDS = 0.0005

#: An item for each fork under way.
_forks: list[None] = []
#: By the kernel's id, the threads that began their exit lately, oldest first.
_exiting: dict[int, Deadline] = {}
_T = TypeVar("_T")


class Thread(threading.Thread):  # noqa: TID251
    def run(self) -> None:
        try:
            super().run()
        finally:
            _forget_old_exits()
            _begin_exit()


def _forget_old_exits() -> None:
    for task, deadline in _exiting.copy().items():
        if not deadline.passed():
            return
        _exiting.pop(task, None)


def _begin_exit() -> None:
    task, patience = threading.get_native_id(), Deadline(_PATIENCE_SECONDS)
    while True:
        _exiting[task] = Deadline(_PATIENCE_SECONDS)
        if not _forks or patience.passed():
            return
        _exiting.pop(task, None)
        time.sleep(_NAP_SECONDS)


def _await_exits() -> None:
    for task, deadline in _exiting.copy().items():
        while task in _exiting and not deadline.passed() and _is_running(task):
            time.sleep(_NAP_SECONDS)


def _is_running(task: int) -> bool:
    return os.path.exists(f"/proc/self/task/{task}")


# Hooks run before a fork in reverse order, so it is announced first. Those that count it are not
# Python code, so that Ctrl-C cannot cut them short.
os.register_at_fork(before=_await_exits)
os.register_at_fork(
    before=partial(_forks.append, None), after_in_parent=_forks.pop, after_in_child=_forks.clear
)


class Event:
    """It shares no lock, unlike `threading.Event`, which a signal's handler can leave held.

    An interrupted `set` can still leave a waiter to its timeout.
    """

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


def run_interruptibly(name: str, work: Callable[[], _T], check: Callable[[], None]) -> _T:
    """Do `work` on a spare thread, calling `check` after each slice that it takes.

    If `check` or a signal's handler raises, the thread is left to finish, and its result dropped.
    """
    results: list[_T] = []
    errors: list[BaseException] = []
    done = Event()

    def attempt() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    thread = Thread(target=attempt, name=f"stateless-pg-{name}", daemon=True)
    thread.start()
    while not done.wait(SLICE):
        check()
    thread.join()
    if errors:
        raise errors.pop()  # taken out, or its traceback would be a cycle that holds the caller
    return results.pop()
