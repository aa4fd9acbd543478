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
from functools import partial

from stateless_pg._group.deadline import Deadline

#: The longest that either waits for the other. An exit takes microseconds of CPU.
_PATIENCE_SECONDS = 2.0
_NAP_SECONDS = 0.0005

#: An item for each fork under way.
_forks: list[None] = []
#: By the kernel's id, the threads that began their exit lately, oldest first.
_exiting: dict[int, Deadline] = {}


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
