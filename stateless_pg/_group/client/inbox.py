"""A member's asynchronous receives, and the messages that have been fetched for them.

Receives are matched with messages in the order made. A match is only provisional until the caller
has seen it, so a receive that is given up hands its message on to the next. Each source that is
waited for has a thread, which fetches from the server with the member's plain receive.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple, TypeVar, cast

from stateless_pg._core.call import Call
from stateless_pg._core.deadline import SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._core.text import describe_exception
from stateless_pg._group.client.lanes import MemberTask
from stateless_pg._group.client.lifeline import MovableDeadline
from stateless_pg._group.client.member import Member
from stateless_pg._group.protocol.messages import ANY
from stateless_pg._os.threads import Event
from stateless_pg._store.client import Buffer

_Method = TypeVar("_Method", bound=Callable[..., Any])
_SERIAL = attrgetter("serial")


class _Item(NamedTuple):
    """A message, or for receives from any rank, the news of a death."""

    serial: int
    src: int
    obj: Any = None
    #: The message, if it could not be decoded. Its receiver tries again, and gets the error.
    raw: Buffer | None = None
    loss: Cause | None = None


class _Unwanted(Exception):
    """Leaves a message on the server."""


class Receive(MemberTask):
    def __init__(
        self, inbox: Inbox, call: str, src: int, deadline: Deadline, use: Callable[[Any], Any]
    ) -> None:
        super().__init__(call, inbox.member.label, inbox.member, None)
        self.src, self.deadline = src, deadline
        self.serial = 0
        self.item: _Item | None = None
        #: The caller has seen that it has ended, so its `item` is its own.
        self.is_settled = False
        #: It was given up and a later receive has been made. It wants nothing until attended.
        self.is_passed_over = False
        self._inbox, self._use = inbox, use

    def accepts(self, src: int) -> bool:
        return self.src in (src, ANY)

    def match(self, item: _Item | None) -> None:
        self.item = item
        if item:
            self._end()
        else:
            self._done.clear()

    def poll(self, seconds: float = 0.0) -> bool:
        return super().poll(seconds) and self._inbox.settle(self)

    def outcome(self) -> Any:
        if item := self.item:
            try:
                self.result = self._open(item)
            except BaseException as error:
                self.error = error
                self._inbox.remove(self, bool(item.loss))
                if not isinstance(error, Failure):
                    Call(self.call, self.label, self.member).failed(error)
            else:
                self._inbox.remove(self, True)
        return super().outcome()

    def attended(self) -> None:
        super().attended()
        self._inbox.resume(self)

    def left(self) -> None:
        if not self.is_inherited():
            self._inbox.give_up(self)

    def dropped(self) -> None:
        self._inbox.drop(self)

    def _open(self, item: _Item) -> Any:
        if item.loss:
            raise Failure(item.loss)
        obj = item.obj if item.raw is None else self._inbox.decode(item.raw)
        return (item.src, obj) if self.src == ANY else self._use(obj)


def _atomic(method: _Method) -> _Method:
    """A finaliser that runs in the middle only notes its receive, which is swept up afterwards."""

    @functools.wraps(method)
    def locked(self: Inbox, *arguments: Any) -> Any:
        try:
            return self.change(lambda: method(self, *arguments))
        finally:
            self.sweep()

    return cast(_Method, locked)


class Inbox:
    def __init__(self, member: Member, decode: Callable[[Buffer], Any]) -> None:
        self.member, self.decode = member, decode
        #: The receives that have neither failed nor been heard, in the order made.
        self._receives: dict[Receive, None] = {}
        #: Those of them that have no message, by source.
        self._waiting: dict[int, OrderedDict[Receive, None]] = {}
        #: Those whose last wait timed out or was cancelled, and that still have their place.
        self._given_up: set[Receive] = set()
        self._dropped: deque[Receive] = deque()
        #: What no receive is matched with, oldest first.
        self._spare: list[_Item] = []
        #: For each source that has a thread, when that must next come back from the server.
        self._fetches: dict[int, MovableDeadline] = {}
        self._serials = itertools.count()
        self._lock = threading.RLock()
        self._changing = False
        self._changed = Event()

    def is_in_use(self) -> bool:
        """If so, a plain receive must go through it too."""
        return bool(self._receives or self._spare or self._fetches)

    @_atomic
    def submit(self, receive: Receive, owner: object) -> None:
        receive.serial, receive.owner = next(self._serials), owner
        self._receives[receive] = None
        rivals = {r for r in self._given_up if r.accepts(receive.src) or receive.accepts(r.src)}
        for rival in rivals:
            rival.is_passed_over, rival.is_settled = True, False
        if rivals:
            self._given_up -= rivals
            self._match_again()
        else:
            self._place(receive)

    @_atomic
    def give_up(self, receive: Receive) -> None:
        """Its `Work` may never be collected, as a traceback can hold it."""
        if receive in self._receives and not receive.is_passed_over:
            self._given_up.add(receive)

    @_atomic
    def resume(self, receive: Receive) -> None:
        self._given_up.discard(receive)
        if receive.is_passed_over:
            receive.is_passed_over = False
            self._match_again()

    @_atomic
    def settle(self, receive: Receive) -> bool:
        receive.is_settled = bool(receive.item) or receive not in self._receives
        return receive.is_settled

    @_atomic
    def remove(self, receive: Receive, consumed: bool) -> None:
        self._remove(receive, consumed)

    def drop(self, receive: Receive) -> None:
        self._dropped.append(receive)
        self.sweep()

    def change(self, action: Callable[[], Any]) -> Any:
        with self._lock:
            if self._changing:
                raise RuntimeError("a signal's handler cannot receive while its thread is doing so")
            try:
                self._changing = True
                while self._dropped:
                    self._remove(self._dropped.popleft(), consumed=False)
                return action()
            except BaseException as error:
                self.member.abort(describe_exception(error))
                self._fail_all(Failure(self.member.cause) if self.member.cause else error)
                raise
            finally:
                self._changing = False
                self._changed.set()

    def sweep(self) -> None:
        """It never waits. Whoever has the lock sweeps after letting go of it."""
        while self._dropped and self._lock.acquire(False):
            try:
                if self._changing:
                    return
                self.change(lambda: None)
            finally:
                self._lock.release()

    def _remove(self, receive: Receive, consumed: bool) -> None:
        item, receive.item, receive.owner = receive.item, None, None
        self._receives.pop(receive, None)
        self._given_up.discard(receive)
        self._stop_waiting(receive)
        if item and not consumed:
            self._spare.append(item)
            self._match_again()

    def _fail(self, receive: Receive, error: BaseException) -> None:
        receive.error = error
        self._remove(receive, consumed=False)
        receive.fail(error)

    def _fail_all(self, error: BaseException) -> None:
        for receive in [each for each in self._receives if not each.item]:
            self._fail(receive, error)

    def _match_again(self) -> None:
        movable = [each for each in self._receives if not each.is_settled]
        self._spare += [each.item for each in movable if each.item]
        self._spare.sort(key=_SERIAL)
        self._waiting.clear()
        for receive in movable:
            receive.match(None)
        for receive in movable:
            if not receive.is_passed_over:
                self._place(receive)
        for src in self._fetches.keys() - self._waiting.keys():
            self._fetches[src].end()

    def _place(self, receive: Receive) -> None:
        """Give it the oldest spare message that it accepts, or else have one fetched."""
        src = receive.src
        for index, item in enumerate(self._spare):
            if receive.accepts(item.src):
                return receive.match(self._spare.pop(index))
        if cause := self.member.cause:
            return self._fail(receive, Failure(cause))
        self._waiting.setdefault(src, OrderedDict())[receive] = None
        if src in self._fetches:
            return self._fetches[src].bring_forward(receive.deadline)
        self._fetches[src] = MovableDeadline(receive.deadline, len(self._fetches))
        return self.member.lanes.start_thread("inbox", lambda: self._fetch_from(src))

    def _stop_waiting(self, receive: Receive) -> None:
        waiting = self._waiting.get(receive.src)
        if waiting and receive in waiting:
            del waiting[receive]
            if not waiting:
                del self._waiting[receive.src]
                if fetch := self._fetches.get(receive.src):
                    fetch.end()

    def _first_for(self, src: int) -> Receive | None:
        firsts = [next(iter(self._waiting[each])) for each in {src, ANY} & self._waiting.keys()]
        return min(firsts, key=_SERIAL, default=None)

    def _fetch_from(self, src: int) -> None:
        member = self.member
        while fetch := self._next_fetch(src):
            call, deadline = fetch
            try:
                if src == ANY:
                    member.receive_any(call, deadline, functools.partial(self._take, ANY))
                else:
                    member.receive(call, src, deadline, functools.partial(self._take, src, src))
            except _Unwanted:
                self._changed.clear()
                self._changed.wait(SLICE / 10)
            except Failure as failure:
                self._fetch_failed(src, deadline, Failure(failure.cause))
            except BaseException as error:
                self._fetch_failed(src, deadline, error)

    @_atomic
    def _next_fetch(self, src: int) -> tuple[str, Deadline] | None:
        if src not in self._waiting:
            del self._fetches[src]
            return None
        soonest = min(self._waiting[src], key=attrgetter("deadline.at"))
        self._fetches[src] = MovableDeadline(soonest.deadline, len(self._fetches))
        return soonest.call, self._fetches[src]

    def _take(self, asked: int, src: int, raw: Buffer) -> None:
        if not self._is_wanted(asked, src):
            raise _Unwanted
        try:
            item = _Item(0, src, self.decode(raw))
        except Exception:
            item = _Item(0, src, raw=raw)
        self._deliver(item)

    @_atomic
    def _is_wanted(self, asked: int, src: int) -> bool:
        """An earlier receive from any rank must get the oldest, which this may not be."""
        first = self._first_for(src)
        return first is not None and asked in (first.src, ANY)

    @_atomic
    def _deliver(self, item: _Item) -> None:
        self._add(item)

    def _add(self, item: _Item) -> None:
        item = item._replace(serial=next(self._serials))
        if receive := self._first_for(item.src):
            self._stop_waiting(receive)
            receive.match(item)
        else:
            self._spare.append(item)

    @_atomic
    def _fetch_failed(self, src: int, deadline: Deadline, error: BaseException) -> None:
        failed = list(self._waiting.get(src, ()))
        if not isinstance(error, Failure):
            failed = failed[:1]
        elif self.member.cause:
            error = Failure(self.member.cause)
        elif error.cause.kind == "timeout":
            failed = [r for r in failed if r.deadline.at <= min(deadline.at, monotonic())]
        elif src == ANY:  # the coordinator tells of each death once, so this must not be lost
            return self._add(_Item(0, ANY, loss=error.cause))
        for receive in failed:
            self._fail(receive, error)
        return None
