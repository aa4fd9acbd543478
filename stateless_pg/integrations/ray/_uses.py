"""Which of the driver's calls uses an actor's communicator or group.

That shows two things that the communicator cannot see: calls that reach it out of the driver's
order, and a call that is about to succeed with work that a GPU has yet to do. A use shows only
once it is made, so among members that were sent different calls, one that overtakes may return.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from stateless_pg._comm import PyNcclCommunicator
from stateless_pg.errors import AbortedError, StatelessError

#: Methods that pair with nothing, or only through others.
_LOCAL = {"change_state", "group_start", "group_end", "grouped", "batch_isend_irecv", "shrink"}
#: Methods after which the caller knows what became of its work.
_SETTLING = {"synchronize", "deregister_comm_window", "abort", "destroy", "close"}
#: Where each transfer has its peer among the arguments, and under which name.
_PEERS = {"send": (1, "dst"), "recv": (1, "src"), "send_obj": (1, "dst"), "recv_obj": (0, "src")}

_OVERTAKEN = (
    "a call of the driver's used the group after a later one had; in an async or threaded actor, "
    "wait for one call's result before making the next that uses the same group"
)


@dataclass
class DriverCall:
    #: Its place among all that the driver has made.
    turn: int
    #: The communicators on which it has enqueued work, and has not heard the outcome.
    unconfirmed: set[PyNcclCommunicator] = field(default_factory=set)
    #: An asyncio task that the call started has its context, and may outlive it.
    over: bool = False


_current: ContextVar[DriverCall | None] = ContextVar("stateless_pg_driver_call", default=None)
_lock = threading.RLock()


@contextlib.contextmanager
def running(turn: int) -> Iterator[None]:
    """It waits for the call's work, as an error that is raised in an idle actor reaches nobody."""
    call = DriverCall(turn)
    before = _current.set(call)
    try:
        yield
        for comm in list(call.unconfirmed):
            comm.synchronize()
    finally:
        call.over = True
        _current.reset(before)


def watch(comm: PyNcclCommunicator) -> None:
    """By their classes, so that whatever is split off it or its group is watched too."""
    used: list[Any] = [comm, comm.group]
    for each in used:
        each.__class__ = _watched(each.__class__)


@functools.cache
def _watched(base: type[Any]) -> type[Any]:
    methods = inspect.getmembers(base, inspect.isfunction)
    noting = {name: _noting(m) for name, m in methods if name[0] != "_" and name not in _LOCAL}
    return type(base.__name__, (base,), noting)


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    name = method.__name__

    @functools.wraps(method)
    def noting(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = _current.get()
        if call is None or call.over:
            return method(self, *args, **kwargs)
        if name in _SETTLING:
            call.unconfirmed.discard(self)
            return method(self, *args, **kwargs)
        lane: Hashable = None
        if name in _PEERS:
            place, keyword = _PEERS[name]
            lane = name, str(args[place] if place < len(args) else kwargs.get(keyword))
        _take_turn(self, lane, call.turn)
        try:
            result = method(self, *args, **kwargs)
        except StatelessError:
            call.unconfirmed.discard(self)
            raise
        _take_turn(self, lane, call.turn)  # another thread may have got in first
        if isinstance(self, PyNcclCommunicator) and self.backend == "nccl":
            call.unconfirmed.add(self)
        return result

    return noting


def _take_turn(used: Any, lane: Hashable, turn: int) -> None:
    with _lock:
        turns = vars(used).setdefault("_latest_turns", {})
        latest = turns[lane] = max(turns.get(lane, 0), turn)
    if latest > turn and used.world_size > 1:
        used.abort(_OVERTAKEN)
        raise AbortedError(
            f"rank {used.rank} aborted the group: {_OVERTAKEN}", [used.rank], _OVERTAKEN
        )
