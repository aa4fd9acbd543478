"""Waiting for a call that cannot be interrupted, in a way that can."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from stateless_pg._group import threads
from stateless_pg._group.deadline import SLICE
from stateless_pg._group.event import Event

_T = TypeVar("_T")


def run(name: str, work: Callable[[], _T], check: Callable[[], None]) -> _T:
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

    thread = threads.Thread(target=attempt, name=f"stateless-pg-{name}", daemon=True)
    thread.start()
    while not done.wait(SLICE):
        check()
    thread.join()
    if errors:
        raise errors.pop()  # taken out, or its traceback would be a cycle that holds the caller
    return results.pop()
