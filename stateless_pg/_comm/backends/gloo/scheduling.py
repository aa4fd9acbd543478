"""Keeps the threads that drive Gloo from taking each other's cores.

Gloo's event loop spins while a sender holds a connection's lock. If a thread that the sender woke
has taken its core, the loop spins for a whole time slice, which is longer than most calls.
"""

from __future__ import annotations

import contextlib
import os


def give_way() -> None:
    """Have this thread, and those that it starts, preempt no other when they wake."""
    with contextlib.suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
