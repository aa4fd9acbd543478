"""The thread of a member whose group can outlive its server.

It reconnects and restores the group, whatever the member's own threads are doing. Between restarts
it copies what the server asks it to, and at the end it stays until the others can do without it.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import select
import sys
import threading
from time import monotonic

from stateless_pg._core.deadline import GRACE, SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure, abort_reason, server_lost
from stateless_pg._core.text import describe_exception
from stateless_pg._group.client import join, object_store
from stateless_pg._group.client.data import Refusal, batches
from stateless_pg._group.client.resumable import (
    Phase,
    ResumableDataLine,
    ResumableLifeline,
    given_up,
)
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.messages import IN_GOOD_ORDER, JOIN_REQUEST
from stateless_pg._os import lifetime
from stateless_pg._os.address import Endpoint, parse_address, resolve
from stateless_pg._os.threads import Event, Thread

#: The first try at reaching a server. A proxy may accept the connection, and then say nothing. Each
#: try that runs out doubles it, or a crowd that is slow to get in would start again for ever.
_ATTEMPT_SECONDS = 5.0
_CONNECT_SECONDS = 1.0
_NOTHING = framing.pack(["nothing"])
_log = logging.getLogger("stateless_pg")


class _Interrupted(Failure):
    """The server was lost, or the member has closed."""

    def __init__(self) -> None:
        super().__init__(Cause("lost", "the server was lost again"))


class Keeper:
    def __init__(
        self, joined: join.Joined, token: bytes | None, address: str, seconds: float
    ) -> None:
        """`seconds` is the longest that it stays for the others' sake."""
        assert isinstance(joined.lifeline, ResumableLifeline)
        self._line = joined.lifeline
        self.data = ResumableDataLine(joined.data, self._line)
        self._joined, self._token, self._address = joined, token, address
        self._patience = max(seconds, GRACE)
        self._pause = self._line.pause
        #: Between looks for chores, and in waits that the server's answer or its loss ends.
        self._rest = max(self._pause, min(2.0, self._line.world_size / 512))
        self._leaving: tuple[Cause, str, Deadline] | None = None
        self._is_broken = False
        self._closed = Event()
        self._thread = Thread(target=self._run, name="stateless-pg-keeper", daemon=True)

    def start(self) -> None:
        lifetime.track(self, lifetime.MEMBERS)
        self._thread.start()

    def leave(self, cause: Cause, how: str, block: bool, is_broken: bool) -> None:
        """Unless it may `block`, and can, its thread goes on waiting to be released.

        Closing a broken group, as on the way out of Ctrl-C, does not wait for a server to return.
        """
        line = self._line
        if how in IN_GOOD_ORDER and not self._leaving and not line.lost:
            self._leaving = cause, how, Deadline(self._patience)
            line.send(["leaving", how])
        if not (self._leaving and self._thread.is_alive()) or line.lost:
            self._close(cause, how)
        self._is_broken |= is_broken
        if block and not line.is_interrupted and self._is_worth_waiting():
            self._await_end()

    def has_yet_to_claim(self, name: str, endpoint: Endpoint, server_id: bytes) -> bool:
        """Whether that server has yet to hear of seats for which other ranks may ask it again."""
        line = self._line
        is_alike = self._joined.membership["name"] == name and self._joined.endpoint == endpoint
        return is_alike and line.server_id != server_id and line.memory.is_new and not line.lost

    def forget_collectives(self) -> None:
        with self._line.lock:
            self._line.memory.forget_collectives()

    def close_at_exit(self) -> None:
        has_failed = abort_reason(sys.exc_info()[1] or getattr(sys, "last_value", None))
        if self._leaving and (has_failed or not self._is_worth_waiting()):
            self._close(*self._leaving[:2])
        self._await_end()

    def disown(self) -> None:
        """Its thread and its sockets are not in the child."""

    def _is_worth_waiting(self) -> bool:
        if not (self._is_broken and self._leaving):
            return True
        line = self._line
        line.wait(lambda: self._may_leave() or not line.is_reachable, monotonic() + GRACE)
        return self._may_leave()

    def _await_end(self) -> None:
        if threading.current_thread() is self._thread:  # a finaliser
            return
        if self._leaving:
            cause, how, deadline = self._leaving
            line, explained = self._line, Deadline(1.0)
            if not line.wait(self._may_leave, explained.at, self._pause) and not line.is_reachable:
                _log.warning("closing %s waits for its server to come back", line.label)
            line.wait(self._may_leave, deadline.at, self._pause)
            self._close(cause, how)
        if self._thread.is_alive():
            self._thread.join(GRACE)

    def _may_leave(self) -> bool:
        line = self._line
        return bool(
            line.lost or (self._leaving and (line.is_released or self._leaving[2].passed()))
        )

    def _close(self, cause: Cause, how: str) -> None:
        self._line.close(cause, how)
        self.data.close()
        self._closed.set()
        lifetime.forget(self)

    def _run(self) -> None:
        line = self._line
        try:
            while not self._may_leave():
                with contextlib.suppress(_Interrupted):
                    self._step()
        except Failure as failure:
            line.give_up(failure.cause)
        except Exception as error:  # such as a lack of memory; the others must not count on it
            line.give_up(given_up(describe_exception(error), line.hosts))
        finally:
            if self._leaving:
                self._close(*self._leaving[:2])
            self.data.close()

    def _step(self) -> None:
        line = self._line
        if line.phase is Phase.DOWN:
            self._reconnect()
        elif line.phase is Phase.RESUMED:
            line.go_on()
            _log.info("%s has resumed", line.label)
        elif line.phase is Phase.RESTORING:
            if line.must_upload:
                self._upload()
            line.wait(
                lambda: line.phase is not Phase.RESTORING or line.must_upload,
                monotonic() + self._rest,
                self._rest,
            )
        else:
            self._do_chores()
            # Waking for every answer would slow the member's own calls.
            hung_up = line.socket_ready(select.POLLRDHUP, self._rest)
            line.wait(lambda: line.phase is Phase.DOWN, monotonic() + SLICE * hung_up)

    def _do_chores(self) -> None:
        line, memory = self._line, self._line.memory
        try:
            while memory.bequests and not self._leaving:
                self._inherit(memory.bequests.pop())
            if memory.is_behind and not self._leaving:
                # The second call tells the server that the first one's changes have come.
                memory.is_behind = False
                self.data.call_store(_NOTHING, self._check_up)
                version = memory.store_version
                self.data.call_store(_NOTHING, self._check_up)
                if memory.store_version != version:
                    memory.is_behind = True
        except Refusal:
            pass  # it has just left
        except _Interrupted:
            raise
        except Failure:  # its data connection has failed, which has broken the group
            line.poll()

    def _inherit(self, src: int) -> None:
        line, check = self._line, self._check_up
        listed = self.data.ask(["bequest", src], (), check)
        for number, weight, serial in framing.parse(listed, len(listed)):
            slot = src, number, line.rank
            with line.lock:
                if line.memory.has_place(slot):
                    continue
            if pieces := object_store.copy_of(self.data, slot, line.world_size, check):
                with line.lock:
                    line.memory.inherit(slot, pieces, weight, serial)
        line.send(["inherited", src])

    def _check_up(self) -> None:
        self._line.poll()
        if self._line.phase is not Phase.UP or self._may_leave():
            raise _Interrupted

    def _reconnect(self) -> None:
        line = self._line
        (how, since), seconds = line.loss, line.resume_within
        self.data.close()
        line.stop_sending()
        _log.warning(
            "%s: the server %s; waiting up to %g s for it to return", line.label, how, seconds
        )
        problem, endpoints, longest = "", [self._joined.endpoint], _ATTEMPT_SECONDS
        while not self._may_leave():
            left = since + seconds - monotonic()
            deadline = Deadline(min(max(left, 0), longest))
            try:
                with contextlib.suppress(ConnectionError):  # it may return at another address
                    endpoints = resolve(*parse_address(self._address), deadline)
                return self._resume(endpoints, deadline, since)
            except Refusal:
                raise
            except OSError as error:
                problem = join.explain(error)
            except Failure as failure:
                problem = failure.cause.text
            if left <= 0:
                what = f"the server {how} and did not come back within {seconds:g} s"
                raise Failure(server_lost(what, line.hosts, f": {problem}"))
            longest *= 1 + deadline.passed()
            self._closed.wait(min(self._pause, left))
        return None

    def _resume(self, endpoints: list[Endpoint], deadline: Deadline, since: float) -> None:
        line = self._line
        with contextlib.ExitStack() as on_failure:
            connected, endpoint = join.connect(endpoints, deadline, _CONNECT_SECONDS)
            fresh = join.greet(connected, self._token, deadline, on_failure)
            if fresh.server_id == line.server_id:
                why = "it is still running, and took the loss of this connection for a death"
                raise Refusal(given_up(why, line.hosts))
            data = join.open_data(fresh, endpoint, self._token, deadline)
            on_failure.callback(data.close)
            data.pause = self._rest

            def check() -> None:
                if fresh.poll() or self._may_leave():
                    raise _Interrupted

            with line.undisturbed():
                request = line.memory.request(monotonic() - since)
                pieces, facts = line.memory.report()
            fresh.send(request)
            is_answered = functools.partial(fresh.has_answer, JOIN_REQUEST)
            while not fresh.wait(is_answered, monotonic() + self._rest, self._rest):
                check()
            try:
                fresh.answer(JOIN_REQUEST, deadline)
            except Failure as failure:
                raise Refusal(given_up(failure.cause.text, line.hosts)) from None
            for put, parts in batches(pieces):
                data.ask(put, parts, check)
            self._joined.endpoint, self.data.connection = endpoint, data
            line.move_to(fresh, facts)
            on_failure.pop_all()

    def _upload(self) -> None:
        line = self._line

        def check() -> None:
            line.poll()
            if line.phase is Phase.DOWN or self._may_leave():
                raise _Interrupted

        with line.lock:
            line.must_upload = False
            copy = framing.pack([line.memory.store_version, line.memory.store])
        with contextlib.suppress(OSError):  # the lifeline will say what has happened
            self.data.connection.ask(["load"], [copy], check)
