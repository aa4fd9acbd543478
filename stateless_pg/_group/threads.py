"""The package's threads, which a fork never catches halfway through their exit.

When Python counts a thread as ended, the C library has yet to free what it held, under locks that
a fork does not reset. A child that inherits the resolver's lock hangs in every name look-up.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque

from stateless_pg._group.deadline import Deadline

#: An exit takes microseconds of CPU. After this long, its id may be another thread's.
_EXIT_SECONDS = 2.0
_NAP_SECONDS = 0.0005

#: Held across a fork, so that no thread begins its exit meanwhile.
_lock = threading.RLock()
#: The kernel's ids of the threads that began their exit lately, oldest first.
_exiting: deque[tuple[int, Deadline]] = deque()


class Thread(threading.Thread):  # noqa: TID251
    def run(self) -> None:
        try:
            super().run()
        finally:
            with _lock:
                while _exiting and _exiting[0][1].passed():
                    _exiting.popleft()
                _exiting.append((threading.get_native_id(), Deadline(_EXIT_SECONDS)))


def _await_exits() -> None:
    while _exiting:
        task, deadline = _exiting[0]
        if deadline.passed() or not os.path.exists(f"/proc/self/task/{task}"):
            _exiting.popleft()
        else:
            time.sleep(_NAP_SECONDS)


# Hooks run before a fork in reverse order, so the lock is taken first.
os.register_at_fork(before=_await_exits)
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
