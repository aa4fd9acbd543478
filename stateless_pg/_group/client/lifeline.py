"""A member's socket to the coordinator.

It has no thread of its own. Whichever waiting thread comes first reads for all the others, so the
usual case of one thread pays for no hand-over.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import select
import socket
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any, Literal

from stateless_pg._core.deadline import GRACE, LEAST_GRACE, SLICE, Deadline
from stateless_pg._core.failure import Cause, Failure, server_lost
from stateless_pg._core.text import clip, name_ranks
from stateless_pg._group.client.monitor import PeerMonitor
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._group.protocol.messages import COLLECTIVE, GO, GO_FRAME, JOIN_REQUEST
from stateless_pg._os.sockets import AT_ONCE, WITH_THE_NEXT, Socket, is_network_trouble
from stateless_pg._os.threads import is_only_caller

#: To an arrival: the collective's value, None to go on, or for a `grow`, True if newcomers wait.
Answer = bytes | Literal[True] | None
BROKE_THE_PROTOCOL = "broke the protocol"

_OK = GO[:2]
#: Only the main thread has Ctrl-C to look for, and all else that ends such a wait wakes it.
#: A thousand threads that woke every `SLICE` would leave the GIL to nobody else.
_THREADS_SLICE = 8 * SLICE
_STUCK_SECONDS = 0.2


def answer_slice() -> float:
    return SLICE if threading.get_ident() == threading.main_thread().ident else _THREADS_SLICE


@functools.lru_cache(maxsize=1024)
def _bare(call: str, reads: bool) -> bytes:
    return framing.frame(["arrive", call, reads, b""])


class MovableDeadline(Deadline):
    """For a request on behalf of several calls. Another thread may bring it forward."""

    __slots__ = ("stretch",)

    def __init__(self, first: Deadline, others: int) -> None:
        """With many `others` like it, each looks at the time less often."""
        super().__init__(first.seconds)
        self.at = first.at
        self.stretch = min(_THREADS_SLICE, SLICE * (1 + others // 16))

    def bring_forward(self, other: Deadline) -> None:
        if other.at < self.at:
            self.seconds, self.at = other.seconds, other.at

    def end(self) -> None:
        self.at = min(self.at, monotonic())


class Lifeline(PeerMonitor):
    has_coordinator = True

    def __init__(self, connected: Socket, parser: framing.Parser | None = None) -> None:
        """With a `parser`, it takes over a connection that has been greeted."""
        super().__init__(0, 0, "")  # until the group has formed
        #: From the handshake: what names the server's life, and how long a restart may take.
        self.server_id = self.challenge = b""
        self.resume_within = 0.0
        self.protocol_error: ValueError | None = None
        #: Handshake and status messages.
        self.mail: list[Message] = []
        self._socket = connected
        poller = select.poll()
        poller.register(connected, select.POLLIN)
        self._readable = poller.poll  # used only under `_reading`
        self._parser = parser or framing.Parser()
        self._unsent = b"" if parser else framing.PREAMBLE
        self._numbers = itertools.count(COLLECTIVE + 1)
        self._answers: dict[int, Message | None] = {JOIN_REQUEST: None}
        self._sending = threading.RLock()
        self._reading = threading.Lock()
        self._news_lock = threading.RLock()
        self._news = threading.Condition(self._news_lock)
        self._followers = 0

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def is_reachable(self) -> bool:
        """False while it waits for a server to come back."""
        return True

    @property
    def pause(self) -> float:
        """Between looks. A thousand members in one process must leave the GIL to others."""
        return SLICE * min(5, 1 + self.world_size // 64)

    def hand_over(self) -> tuple[Socket, framing.Parser]:
        return self._socket, self._parser

    def socket_ready(self, event: int, seconds: float) -> bool:
        return self._socket.ready(event, seconds)

    def stop_sending(self) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def has_answer(self, number: int) -> bool:
        return self._answers[number] is not None

    def send(self, message: Message, urgent: bool = True) -> None:
        """Never blocks. If the socket has failed, the next read says so."""
        data = framing.frame(message)
        with self._sending:
            self._flush(data, AT_ONCE if urgent else WITH_THE_NEXT)

    _tell = send

    def request(self, kind: str, deadline: Deadline, *fields: Any) -> Any:
        number = next(self._numbers)
        self._answers[number] = None
        self.send([kind, number, *fields])
        return self.answer(number, deadline)

    def meet(self, call: str, reads: bool, record: bytes, deadline: Deadline) -> Answer:
        """Arrive at a collective, and wait for the answer.

        With more ranks than cores, each wakes to cold caches, and every function that it passes
        through costs microseconds. So the usual case is written out: this thread is alone, and
        the next thing to come is its answer.
        """
        answers = self._answers
        arrival = framing.frame(["arrive", call, reads, record]) if record else _bare(call, reads)
        answers[COLLECTIVE] = None
        with self._sending:
            self._flush(arrival, AT_ONCE)
        stretch = answer_slice()
        if deadline.at - monotonic() > stretch and self._reading.acquire(False):
            try:
                if answers[COLLECTIVE] is None and not (self.cause or self._unsent):
                    data = self._receive(stretch)
                    if data == GO_FRAME and self._parser.between_frames:
                        return None
                    if data is not None:
                        message = self._parser.single(data)
                        if message and len(message) == 3 and message[:2] == _OK:
                            return message[2]  # type: ignore[no-any-return]
                        self._take(data)
            finally:
                self._stop_reading()
        return self.answer(COLLECTIVE, deadline)  # type: ignore[no-any-return]

    def answer(self, number: int, deadline: Deadline) -> Any:
        """Wait for a request's answer. One that came before the group broke still stands."""

        def answered() -> bool:
            return self._answers[number] is not None or self.cause is not None

        try:
            if number == COLLECTIVE and self.dependents:
                # A peer may be in a tensor call that needs this rank.
                patience = min(deadline.at, monotonic() + _STUCK_SECONDS)
                if not self.wait(answered, patience) and is_only_caller():
                    self.send(["stuck"])
            if isinstance(deadline, MovableDeadline):
                self.wait(lambda: answered() or deadline.passed(), deadline.at, deadline.stretch)
            else:
                self.wait(answered, deadline.at, answer_slice())
            if not answered():
                self.send(["expire", number, deadline.seconds])
                self.wait(answered, max(deadline.at + GRACE, monotonic() + LEAST_GRACE))
        finally:
            answer = self._answers.pop(number)
        if answer is None:
            raise Failure(self.cause or self.silence(deadline))
        if answer[0] == "error":
            raise Failure(answer[1])
        return answer[1]

    def wait(self, done: Callable[[], object], until: float, stretch: float = SLICE) -> bool:
        """Read until `done()` or the time `until`. Even if that has passed, it reads once."""
        while not done():
            seconds = max(0.0, min(until - monotonic(), stretch))
            if self.lost:
                break
            if self._reading.acquire(False):
                try:
                    if not done():
                        self._read(seconds)
                finally:
                    self._stop_reading()
            elif seconds:
                self._follow(done, seconds)
            if not seconds:
                break
        return bool(done())

    def silence(self, deadline: Deadline) -> Cause:
        text = (
            f"timed out after {deadline.seconds:g} s: {self._server()} does not answer; "
            "its process is frozen or holds the GIL, or the network is too slow"
        )
        return Cause("timeout", text, self.hosts)

    def server_loss(self, how: str) -> Cause:
        return server_lost(f"{self._server()} {how}", self.hosts, "; see its log")

    def close(self, cause: Cause, how: str, patience: float = 0.0) -> None:
        """Leave. With `patience`, wait that long for the server to have taken note."""
        self.cause = cause  # first, as our leaving makes errors that other threads may see
        try:
            self.send(["bye", clip(how)])
            if patience:
                self.wait(lambda: self.lost, monotonic() + patience)
        finally:
            self.cause = self.lost = cause
            self._hang_up()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)  # wakes a thread that is reading
        # The read that holds the lock may be this thread's own, so do not insist.
        locked = self._reading.acquire(timeout=2 * SLICE)
        with self._sending:
            self._socket.close()
        if locked:
            self._reading.release()

    def _server(self) -> str:
        return f"the server in {name_ranks(self.hosts)}" if self.hosts else "the server"

    def _follow(self, done: Callable[[], object], seconds: float) -> None:
        with self._news_lock:
            self._followers += 1
            try:
                if not done() and self._reading.locked():
                    self._news.wait(seconds)
            finally:
                self._followers -= 1

    def _stop_reading(self) -> None:
        self._reading.release()
        if self._followers:
            with self._news_lock:
                self._news.notify_all()

    def _send_all(self, many: Iterable[Message]) -> None:
        """With `_sending` held."""
        self._flush(b"".join(map(framing.frame, many)), AT_ONCE)

    def _flush(self, data: bytes, flags: int) -> None:
        # Taken out first, so that it can never go twice.
        if self._unsent:
            data, self._unsent = self._unsent + data, b""
        try:
            sent = self._socket.send(data, flags)
        except BlockingIOError:
            sent = 0
        except OSError:
            return
        if sent < len(data):
            self._unsent = data[sent:] + self._unsent

    def _read(self, seconds: float) -> None:
        """Read once, waiting up to `seconds`. With none, read all that has come."""
        # The preamble alone waits for the hello: nothing is sent to a program that is not ours.
        if self._unsent and self._unsent != framing.PREAMBLE:
            with self._sending:
                self._flush(b"", AT_ONCE)
        while not self.lost and (data := self._receive(seconds)) is not None:
            self._take(data)
            if seconds:
                return

    def _receive(self, seconds: float) -> bytes | None:
        try:
            if seconds and not self._readable(seconds * 1000):
                return None
            return self._socket.recv(1 << 16)
        except BlockingIOError:
            return None
        except ConnectionResetError:
            return b""
        except OSError as error:
            if not is_network_trouble(error):
                raise
            self._end("stopped answering, so its host or the network is down")
            return None

    def _take(self, data: bytes) -> None:
        if not data:
            self._end("died")
        try:
            for message in self._parser.feed(data):
                self._note(message)
        except ValueError as error:
            # A copy, as a traceback would keep the callers, and so their group, alive.
            self.protocol_error = ProtocolError(str(error))
            self._end(BROKE_THE_PROTOCOL)

    def _note(self, message: Message) -> None:
        match message:
            case ["ok", number, value] if type(number) is int:
                self._keep(number, ["ok", value])
            case ["error", int(number), fields]:
                self._keep(number, ["error", Cause.from_wire(fields)])
            case ["broken", fields]:
                self.cause = self.cause or Cause.from_wire(fields)
                self.announced = True
            case ["hosts", list(ranks)] if all(type(rank) is int for rank in ranks):
                self.hosts = ranks
            case ["closing"]:
                self._end("has closed")
            case ["challenge" | "full" | "welcome" | "denied" | "group" | "member", *_]:
                self.mail.append(message)
            case _:
                self._hear(message)

    def _keep(self, number: int, answer: Message) -> None:
        if number in self._answers:  # otherwise its caller has given up
            self._answers[number] = answer

    def _end(self, how: str) -> None:
        loss = self.server_loss(how)
        self.cause = self.cause or loss
        self.lost = self.lost or loss
