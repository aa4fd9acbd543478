"""The driver's side of `ActorGroup.connect`: a server for each named group.

The server is here rather than in an actor so that the group outlasts any one of them, and so that
closing it ends the waits of actors that are too busy to be asked.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ray.exceptions import PendingCallsLimitExceeded

from stateless_pg._os import threads
from stateless_pg._os.sockets import Check
from stateless_pg.integrations.ray import _groups_in_actor, _node, _server
from stateless_pg.integrations.ray._abort_on_error import Traits
from stateless_pg.integrations.ray._groups_in_actor import Ticket

#: How long an actor has to leave a group, before its server is closed instead.
PATIENCE = 1.0

# An actor may be in several `ActorGroup`s, and its failure in any one concerns all of its groups.
_open: list[Connection] = []
_lock = threading.RLock()
_thread = threading.local()

_T = TypeVar("_T")


class Connection:
    def __init__(self, name: str, actors: Sequence[Any]) -> None:
        self.name = name
        self.actors = frozenset(actors)
        #: Each actor's, by name, once it has answered the roll call.
        self.methods: dict[Any, dict[str, Traits]] = {}
        #: Held while a call goes out to the members, from taking its tickets to `note_sent`.
        self.sending = threading.Lock()
        self._last_numbers: dict[Any, int] = {}
        self._behind: set[Any] = set()
        self.session = _node.session()
        with _lock:
            end(each for each in _open if each.session != self.session)
            if any(each.name == name for each in involving(actors)):
                raise ValueError(
                    f"some of these actors are in a group named {name!r} already; "
                    "disconnect it first, or choose another name"
                )
            self.server, self.server_address = _server.open_server()
            _open.append(self)
            # Registered last, so it runs while Ray is up, and before servers wait for their groups.
            atexit.unregister(_end_all)
            atexit.register(_end_all)

    def start_numbering(self) -> None:
        """Only once all have joined, as an actor counts no call that it ran before that."""
        self._last_numbers = dict.fromkeys(self.actors, 0)

    def ticket(self, actor: Any, in_order: bool) -> Ticket:
        numbered = in_order and actor in self._last_numbers
        number = self._last_numbers[actor] + 1 if numbered else None
        return Ticket(self.server_address.token, number, actor in self._behind)

    def note_sent(self, actor: Any, ticket: Ticket) -> None:
        """Apart from `ticket`, so that a call which Ray refuses on the driver leaves no gap."""
        if ticket.number is not None:
            self._last_numbers[actor] = ticket.number

    def note_missed(self, actor: Any) -> None:
        """Its next call can be quicker than the news of a closed server, so that must tell it."""
        self._behind.add(actor)


def in_one_order(
    connections: Iterable[Connection], send: Callable[[], _T], check: Check = lambda: None
) -> _T:
    """Run `send` while no other does, so that all members get the driver's calls in one order.

    It runs on a spare thread, where no signal's handler can cut it short or make a call in its
    midst. If the caller stops waiting, it either has the locks already and reaches every actor
    ahead of the caller's next call, or never runs.
    """
    if getattr(_thread, "sending", False):
        raise RuntimeError("an ActorGroup cannot be called while it pickles another call")
    locks = [each.sending for each in sorted(set(connections), key=id)]
    wanted = True

    def locked() -> _T:
        _thread.sending = True
        with contextlib.ExitStack() as held:
            for lock in locks:
                held.enter_context(lock)
            if not wanted:
                raise concurrent.futures.CancelledError
            return send()

    try:
        return threads.run_interruptibly("ray-send", locked, check)
    finally:
        wanted = False


def involving(actors: Iterable[Any]) -> list[Connection]:
    wanted = set(actors)
    with _lock:
        return [each for each in _open if not wanted.isdisjoint(each.actors)]


def end(connections: Iterable[Connection], patience: float = PATIENCE) -> None:
    """An actor that is busy lets go of its communicator when it is next free."""
    with _lock:
        ending = [each for each in connections if each in _open]
        _open[:] = [each for each in _open if each not in ending]
    try:
        leaving = []
        for each in ending:
            for actor in each.actors if each.session == _node.session() else ():
                # One that takes no more calls keeps a communicator that the closing server breaks.
                with contextlib.suppress(PendingCallsLimitExceeded):
                    ref = actor.__ray_call__.remote(
                        _groups_in_actor.leave, each.name, each.server_address.token
                    )
                    leaving.append(ref.future())
        concurrent.futures.wait(leaving, patience)
    finally:
        for each in ending:
            each.server.close()


def _end_all() -> None:
    end(_open)
