"""The package's threads and waits, and its one rule for Ctrl-C and forks.

A signal's handler or a finaliser can run, raise or fork between any two steps of our code, and may
call the package. Nothing may then hang or pass for a success. So everywhere:

- A wait for a peer sleeps a `SLICE` at a time, on a socket or this module's `Event`, and what
  cannot be interrupted runs on a spare thread, as in `run_interruptibly`.
- An exception that is not ours breaks the group, as the call may be half made (`_core/call.py`).
- A thing gets its owner before it is opened, and state is cleared before it is acted on. Closing
  goes through `lifetime.finish_closing`. Locks are taken directly, never through a `Condition`.
- A forked child disowns all that is open (`lifetime`), so each call looks for a cause before it
  takes a lock or touches CUDA.

Races inside CPython, glibc or torch are not guarded. An interrupt while Python itself wraps a
socket or starts a thread can lose that one, or come out as a RuntimeError. What was half made stays
open until the exception is collected. A fork during another thread's name look-up can inherit the
resolver's lock, and a handler that closes a group in the middle of a fork takes some seconds.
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
#: Threads that make no call of a group's or a communicator's.
_SERVANTS = ("stateless-pg-server", "stateless-pg-keeper")

#: An item for each fork under way.
_forks: list[None] = []
#: By the kernel's id, the threads that began their exit lately, oldest first.
_exiting: dict[int, Deadline] = {}
_T = TypeVar("_T")


class Thread(threading.Thread):  # noqa: TID251
    """Its exit is kept apart from forks, as the C library then frees what it held under locks.

    An exit and a fork each announce themselves and then look for the other, and the exit gives way.
    """

    def run(self) -> None:
        try:
            super().run()
        finally:
            _forget_old_exits()
            _begin_exit()


def is_only_caller() -> bool:
    """Whether no other thread could make a call while this one waits."""
    own = threading.current_thread()
    return not isinstance(own, Thread) and all(
        each is own or each.name in _SERVANTS for each in threading.enumerate()
    )


def holds(lock: threading.RLock) -> bool:
    """Whether this thread does, as when a signal handler has interrupted it."""
    try:
        threading.Condition(lock).notify()
    except RuntimeError:
        return False
    return True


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
    """Unlike `threading.Event`, it has no lock to jam. An interrupted `set` may miss a waiter."""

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
