"""What a fork and an exit do to this process's groups and servers.

It keeps a process-wide list of what is open, so that a forked child can let go of it and an
exiting process can close it in order.
"""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing.util
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, cast

from stateless_pg._os import threads


class Inherited(Protocol):
    def disown(self) -> None:
        """In a forked child: let go without touching what the parent uses. Takes no lock."""


class Resource(Inherited, Protocol):
    def close_at_exit(self) -> None:
        """Close in order, within a deadline."""


# multiprocessing joins a process's children between exit priorities 0 and -1. Members leave before
# that, so that no child waits for them, and servers stop after it, as children may be using them.
MEMBERS = 0
SERVERS = -1

#: Held from making a descriptor until it is tracked, so that no fork falls in between.
fork_lock = threading.RLock()

_open: dict[Resource, int] = {}
#: Held weakly, so that one which has lost its owner still closes, and its peer is told.
_sockets: weakref.WeakSet[Inherited] = weakref.WeakSet()
_identity = secrets.token_hex(8)
_exit_hooked = False
_exiting = False


def identity() -> str:
    """Tells this process from every other, across hosts and pid namespaces."""
    return _identity


def boot_id() -> str:
    """Equal in all processes of one running kernel. Raises OSError without /proc."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def network() -> str:
    """Equal for threads that share a loopback interface."""
    with contextlib.suppress(OSError):
        return f"{boot_id()}/{os.stat('/proc/thread-self/ns/net').st_ino}"
    return socket.gethostname()


def memory_domain() -> str:
    """Equal where ranks can reach and trust each other's abstract Unix sockets."""
    return f"{network()} {os.geteuid()}"


def holds_fork_lock() -> bool:
    """Whether this thread does, as when a signal handler runs in the middle of a fork."""
    return threads.holds(fork_lock)


def track(resource: Resource, stage: int) -> None:
    global _exit_hooked
    with fork_lock:
        _open[resource] = stage
        if not _exit_hooked:
            _exit_hooked = True
            # Unlike atexit, these also run in a child that multiprocessing forked.
            for each in (MEMBERS, SERVERS):
                multiprocessing.util.Finalize(None, _on_exit, (each,), exitpriority=each)


def track_socket(made: Inherited) -> None:
    """With `fork_lock` held. Its owner closes it at an exit, once it has had its last word."""
    _sockets.add(made)


def forget(resource: Inherited) -> None:
    _open.pop(cast(Resource, resource), None)
    _sockets.discard(resource)


def tracked() -> list[Resource]:
    return list(_open.copy())


def leak(value: object) -> None:
    """Keep it from ever being freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def finish_closing(closing: Callable[[bool], None], block: bool) -> None:
    """Run `closing(block)`. If Ctrl-C cuts it short, run it again without blocking, then raise.

    Nobody closes a thing twice, so what was left open would stay so, with its peers waiting.
    """
    try:
        closing(block)
    except BaseException:
        closing(False)
        raise


def has_left_behind() -> bool:
    """Whether this is a daemon thread that runs on after the exit has closed what was open."""
    return _exiting and threading.current_thread().daemon


def _close(stage: int) -> None:
    global _exiting
    _exiting = True  # first: what is tracked too late for the loop below must see this
    for resource, its_stage in _open.copy().items():
        if its_stage >= stage:
            resource.close_at_exit()


def _working_threads() -> list[threading.Thread]:  # noqa: TID251
    ours = (threading.current_thread(), threading.main_thread())
    return [t for t in threading.enumerate() if t.is_alive() and not t.daemon and t not in ours]


def _on_exit(stage: int) -> None:
    # Before Python 3.13, a multiprocessing child gets here ahead of joining its threads, which may
    # still be using a group. They cannot be joined from here: a thread pool's end only later.
    if not _working_threads():
        _close(stage)
    elif stage == SERVERS:
        threads.Thread(target=_close_after_threads, name="stateless-pg-exit").start()


def _close_after_threads() -> None:
    while working := _working_threads():
        working[0].join()
    _close(MEMBERS)
    _close(SERVERS)


def _in_child() -> None:
    global _identity, _exit_hooked, _exiting
    _identity = secrets.token_hex(8)
    _exit_hooked = _exiting = False
    inherited = [*_sockets, *tracked()]
    _open.clear()
    _sockets.clear()
    fork_lock.release()
    for resource in inherited:
        resource.disown()


os.register_at_fork(
    before=fork_lock.acquire, after_in_parent=fork_lock.release, after_in_child=_in_child
)
