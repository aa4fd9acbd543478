"""A member's two connections, in the forms that outlive their server.

Calls notice nothing of a restart but the wait. `keeper.py` does the reconnecting.
"""

from __future__ import annotations

import contextlib
import enum
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any

from stateless_pg._core.deadline import GRACE, SLICE, Deadline
from stateless_pg._core.failure import SERVER_LOST, Cause, Failure
from stateless_pg._group.client.data import DataConnection, DataLine, Piece, Refusal, nested
from stateless_pg._group.client.lifeline import BROKE_THE_PROTOCOL, Answer, Lifeline
from stateless_pg._group.client.memory import Memory
from stateless_pg._group.protocol.framing import Buffer, Message, ProtocolError
from stateless_pg._group.protocol.messages import COLLECTIVE, COLLECTIVES, Slot
from stateless_pg._os.sockets import Check, is_network_trouble
from stateless_pg._os.threads import Event, holds


class Phase(enum.Enum):
    UP = enum.auto()
    #: It has no connection.
    DOWN = enum.auto()
    #: A new server has its report, and waits for the other members'.
    RESTORING = enum.auto()
    #: The group is back, and this member has yet to repeat what the server may not have heard.
    RESUMED = enum.auto()


class ResumableLifeline(Lifeline):
    def __init__(self, greeted: Lifeline) -> None:
        super().__init__(*greeted.hand_over())
        self.resume_within, self.server_id = greeted.resume_within, greeted.server_id
        #: It changes, like the phase, only under `lock`.
        self.memory = Memory()
        self.lock = self._sending
        self.phase = Phase.UP
        #: How many servers it has lost, and how and when it lost the last.
        self.losses = 0
        self.loss = "", 0.0
        self.casualty: Cause | None = None
        self.must_upload = False
        self.is_released = False
        #: While it is `undisturbed`: what is to be sent afterwards.
        self._held: list[Message] | None = None
        #: The threads that are in `wait`.
        self._waiters: list[int] = []
        self._is_up, self._has_socket = Event(), Event()
        self._is_up.set()

    def send(self, message: Message, urgent: bool = True) -> None:
        with self.lock:
            if self._held is not None:
                self._held.append(message)
                return
            self.memory.sent(message)
            if self.phase is Phase.UP or (message[0] == "bye" and self.phase is not Phase.DOWN):
                super().send(message, urgent)

    _tell = send

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """For going through the memory. The lock would not keep out this thread's finalisers."""
        with self.lock:
            held: list[Message] = []
            self._held = held
            try:
                yield
            finally:
                self._held = None
                for message in held:
                    self.send(message)

    def meet(self, call: str, reads: bool, record: bytes, deadline: Deadline) -> Answer:
        self._answers[COLLECTIVE] = None
        self.send(["arrive", call, reads, record])
        return self.answer(COLLECTIVE, deadline)  # type: ignore[no-any-return]

    def answer(self, number: int, deadline: Deadline) -> Any:
        try:
            return super().answer(number, deadline)
        finally:
            with self.lock:
                self.memory.give_up(number)

    def wait(self, done: Callable[[], object], until: float, stretch: float = SLICE) -> bool:
        thread = threading.get_ident()
        self._waiters.append(thread)
        try:
            return super().wait(done, until, stretch)
        finally:
            self._waiters.remove(thread)

    @property
    def is_interrupted(self) -> bool:
        """Whether this is a handler or a finaliser, and no news may come until it returns."""
        return threading.get_ident() in self._waiters or holds(self.lock)

    def silence(self, deadline: Deadline) -> Cause:
        if self.phase is Phase.UP:
            return super().silence(deadline)
        text = f"timed out after {deadline.seconds:g} s: {self._server()} {self.loss[0]}, and "
        if self.phase is Phase.DOWN:
            return Cause("timeout", text + "has yet to come back", self.hosts)
        return Cause("timeout", text + "its successor still waits for other members to resume")

    @property
    def is_reachable(self) -> bool:
        return self.phase is Phase.UP

    def await_up(self, check: Check) -> int:
        """Returns how many servers it had lost by then."""
        while True:
            with self.lock:
                if self.phase is Phase.UP:
                    return self.losses
            check()
            self._is_up.wait(self.pause)

    def move_to(self, greeted: Lifeline, facts: list[Message]) -> None:
        """Take over a new connection, under the old one's descriptor, which C code watches."""
        connected, parser = greeted.hand_over()
        with connected, self.lock:
            if not self.lost:
                os.dup2(connected.fileno(), self._socket.fileno(), inheritable=False)
                self._parser, self._unsent = parser, b""
                self.server_id, self.must_upload = greeted.server_id, False
                self.phase = Phase.RESTORING
                self._has_socket.set()
                self._send_all(facts)

    def go_on(self) -> None:
        with self.undisturbed():
            if self.phase is Phase.RESUMED:
                self._send_all(self.memory.replay())
                self.phase = Phase.UP
                self._is_up.set()

    def overhear(self, notice: Message) -> None:
        """One that came by another connection, as its own copy may be lost with the server."""
        with self.lock:
            self.memory.heard(notice)

    def give_up(self, cause: Cause) -> None:
        self.cause = self.cause or cause
        self.lost = self.lost or cause
        self._hang_up()

    def _receive(self, seconds: float) -> bytes | None:
        if self.phase is Phase.DOWN:
            self._has_socket.wait(seconds)
            return None
        return super()._receive(seconds)

    def _note(self, message: Message) -> None:
        with self.lock:
            match message:
                case ["resumed", int(completed), bool(found), casualty]:
                    self.casualty = None if casualty is None else Cause.from_wire(casualty)
                    self.phase = Phase.RESUMED
                    if answer := self.memory.catch_up(completed, found):
                        self._note(answer)
                case ["error", 0, fields] if self.memory.terms:
                    cause = given_up(Cause.from_wire(fields).text, self.hosts)
                    self.cause, self.lost = self.cause or cause, self.lost or cause
                case ["upload"]:
                    self.must_upload = True
                case ["released"]:
                    self.is_released = True
                case _:
                    try:
                        if not self.memory.heard(message):
                            super()._note(message)
                    except Failure as failure:
                        raise ProtocolError(failure.cause.text) from None

    def _end(self, how: str) -> None:
        with self.lock:
            if not self.memory.terms or how == BROKE_THE_PROTOCOL:
                super()._end(how)
            elif self.phase is not Phase.DOWN:
                self._is_up.clear()
                self._has_socket.clear()
                self.phase, self.loss, self._unsent = Phase.DOWN, (how, monotonic()), b""
                self.losses += 1


def given_up(why: str, hosts: Sequence[int]) -> Cause:
    return Cause(
        "lost", f"the group could not resume after the server's loss: {why}", hosts, SERVER_LOST
    )


class ResumableDataLine(DataLine):
    """It keeps a copy of what it writes, and repeats a request on the next server."""

    _lifeline: ResumableLifeline

    def __init__(self, connection: DataConnection, lifeline: ResumableLifeline) -> None:
        super().__init__(connection, lifeline)
        #: The server remembers only the last change that each rank made to the store.
        self._store_turn = threading.RLock()
        self._store_user = 0
        self._store_calls = 0

    @property
    def casualty(self) -> Cause | None:
        return self._lifeline.casualty

    def put(self, pieces: Iterable[Piece], check: Check) -> None:
        line, slots = self._lifeline, set[Slot]()

        def kept() -> Iterator[Piece]:
            for piece in pieces:
                copy = piece._replace(parts=[b"".join(piece.parts)])
                slots.add(piece.slot)
                with line.lock:
                    line.memory.keep(copy)
                yield copy

        try:
            super().put(kept(), check)
        except Refusal:
            with line.lock:
                for slot in slots:
                    if slot[0] != COLLECTIVES:
                        line.memory.discard(slot)
            raise

    def call_store(self, request: bytes, check: Check) -> Any:
        line, thread = self._lifeline, threading.get_ident()
        if thread in (self._store_user, self.connection.user):
            raise nested()
        if not line.is_reachable and line.is_interrupted:  # so the group cannot resume
            raise nested()
        while not (self._store_turn.acquire(False) or self._store_turn.acquire(timeout=SLICE)):
            check()
            if holds(line.lock):  # which the turn's holder needs
                raise nested()
        try:
            self._store_user = thread
            self._store_calls += 1
            while True:
                losses = line.await_up(check)
                head = ["store", self._store_calls, line.memory.store_version]
                if (payload := self._try(head, [request], check, None, losses)) is None:
                    continue
                result, changes = self.open_answer(payload)
                with line.lock:
                    # Otherwise the next server may have been told of a copy that lacks them.
                    if line.losses == losses:
                        if changes is not None:
                            line.memory.update_store(changes)
                        return result
        except ProtocolError:
            raise self.broke_the_protocol() from None
        finally:
            self._store_user = 0
            self._store_turn.release()

    def ask(
        self,
        request: Message,
        parts: Sequence[Buffer],
        check: Check,
        into: memoryview | None = None,
    ) -> Buffer:
        while True:
            losses = self._lifeline.await_up(check)
            if (payload := self._try(request, parts, check, into, losses)) is not None:
                return payload

    def _try(
        self,
        request: Message,
        parts: Sequence[Buffer],
        check: Check,
        into: memoryview | None,
        losses: int,
    ) -> Buffer | None:
        """None if the server was lost meanwhile."""
        line = self._lifeline
        with line.lock:
            if line.losses != losses:
                return None
            connection = self.connection
        try:
            return connection.ask(request, parts, check, into)
        except ProtocolError:
            raise self.broke_the_protocol() from None
        except OSError as error:
            if not is_network_trouble(error):
                raise
            patience = Deadline(4 * GRACE)  # a proxy may end the two connections some time apart
            while not line.wait(
                lambda: line.losses != losses, monotonic() + line.pause, line.pause
            ):
                check()
                if patience.passed():
                    raise self.lose(error) from None
            return None
