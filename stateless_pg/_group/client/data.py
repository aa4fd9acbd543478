"""A member's second connection to the server, which carries objects and `group.store`.

It is apart from the lifeline so that a frozen process, with much on its way to it, is not taken
for a vanished host. It waits only for the server, and never for a peer.
"""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from stateless_pg._core.deadline import GRACE, SLICE
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.client.lifeline import BROKE_THE_PROTOCOL, Lifeline, answer_slice
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Buffer, Message, ProtocolError
from stateless_pg._group.protocol.messages import Slot
from stateless_pg._os.sockets import AT_ONCE, Check, Socket, is_network_trouble
from stateless_pg._store.client import allocate

_BATCH_BYTES = 1 << 21
_BATCH_PIECES = 512
_FIRST_READ_BYTES = 1 << 16
#: The kernel takes 1,024 buffers in one call.
_MOST_BUFFERS = 512
#: Twice what a group's store may hold.
_LARGEST_ANSWER = 1 << 29


class Piece(NamedTuple):
    """A writer's record in a slot, or one of its chunks."""

    slot: Slot
    writer: int
    number: int
    parts: Sequence[Buffer]


class Refusal(Failure):
    """The server did nothing of what it was asked."""


def nested() -> Refusal:
    text = (
        "a signal handler or a finaliser made this call in the middle of another on this group, "
        "which it would wait for; set a flag there, and make the call afterwards"
    )
    return Refusal(Cause("rendezvous", text))


class DataConnection:
    """Threads take turns on it. A request that `check` ends is finished by the next."""

    def __init__(self, connected: Socket) -> None:
        self._socket = connected
        #: Re-entrant, for a handler that runs just before `user` is set or after it is cleared.
        self._turn = threading.RLock()
        #: The thread that is in the middle of a request.
        self.user = 0
        self._closed = False
        self._unsent: list[Buffer] = []
        #: What has come of the head of an answer that is due, and then what is left of its payload.
        self._head: bytes | None = None
        self._unread = 0
        #: Between checks while it waits for an answer.
        self.pause = SLICE

    def ask(
        self,
        request: Message,
        parts: Sequence[Buffer],
        check: Check,
        into: memoryview | None = None,
    ) -> Buffer:
        """The answer's payload, which is read `into` that if it is of the same size."""
        if (thread := threading.get_ident()) == self.user:
            raise nested()
        while not (self._turn.acquire(False) or self._turn.acquire(timeout=SLICE)):
            check()
        try:
            self.user = thread
            if self._head is not None or self._unread:
                self._finish_last(check)
            self._head = b""
            self._unsent = [framing.data_head(request, sum(map(len, parts))), *parts]
            answer, start = self._exchange(check)
            return self._payload(answer, start, into, check)
        except (Failure, MemoryError):
            self._unsent = [bytes(part) for part in self._unsent]  # the caller's are its own again
            raise
        except BaseException:  # it may have come between a system call and the note of its result
            self._closed = True
            raise
        finally:
            self.user = 0
            self._turn.release()
            if self._closed:
                self.close()

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is using it
        if self._turn.acquire(False):
            try:
                if not self.user:
                    self._socket.close()
            finally:
                self._turn.release()

    def _exchange(self, check: Check) -> tuple[Message, bytes]:
        while self._unsent:
            try:
                sent = self._socket.sendmsg(self._unsent[:_MOST_BUFFERS], (), AT_ONCE)
                self._unsent = framing.rest_of(self._unsent, sent)
            except BlockingIOError:
                check()
                self._socket.wait(select.POLLOUT, check)
        assert self._head is not None
        while not (begun := framing.split_data(self._head)):
            while not self._socket.ready(select.POLLIN, min(self.pause, answer_slice())):
                check()
            self._head += self._receive()
        answer, size, start = begun
        if size > _LARGEST_ANSWER:
            raise ProtocolError("an answer is too long")
        self._head, self._unread = None, size - len(start)
        return answer, start

    def _receive(self) -> bytes:
        if data := self._socket.recv(_FIRST_READ_BYTES):
            return data
        raise ConnectionResetError("the server closed it")

    def _payload(
        self, answer: Message, start: bytes, into: memoryview | None, check: Check
    ) -> Buffer:
        if answer != ["ok"]:
            try:
                cause = Cause.from_wire(answer[-1] if answer else None)
            except ValueError:
                raise ProtocolError("an answer is malformed") from None
            raise Refusal(cause)
        size = len(start) + self._unread
        if into is None or len(into) != size:
            if not self._unread:
                return start
            into = allocate(size)
        into[: len(start)] = start
        self._read(into[len(start) :], check)
        return into

    def _read(self, rest: memoryview, check: Check) -> None:
        while rest:
            self._socket.wait(select.POLLIN, check)
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionResetError("the server closed it")
            self._unread -= count
            if rest := rest[count:]:
                check()

    def _finish_last(self, check: Check) -> None:
        if self._head is not None:
            self._exchange(check)
        while self._unread:
            self._read(allocate(min(self._unread, _BATCH_BYTES)), check)


class DataLine:
    """What a member asks on its data connection. It raises only `Failure` for the network."""

    def __init__(self, connection: DataConnection, lifeline: Lifeline) -> None:
        self.connection = connection
        connection.pause = lifeline.pause
        self._lifeline = lifeline

    @property
    def casualty(self) -> Cause | None:
        """Why an object can be missing although nobody has tampered with it."""
        return None

    def put(self, pieces: Iterable[Piece], check: Check) -> None:
        for request, parts in batches(pieces):
            check()
            self.ask(request, parts, check)

    def get(
        self, slot: Slot, writer: int, number: int, check: Check, into: memoryview | None = None
    ) -> Buffer:
        """Empty if there is no such piece."""
        return self.ask(["get", *slot, writer, number], (), check, into)

    def call_store(self, request: bytes, check: Check) -> Any:
        return self.open_answer(self.ask(["store", 0, 0], [request], check))[0]

    def ask(
        self,
        request: Message,
        parts: Sequence[Buffer],
        check: Check,
        into: memoryview | None = None,
    ) -> Buffer:
        try:
            return self.connection.ask(request, parts, check, into)
        except ProtocolError:
            raise self.broke_the_protocol() from None
        except OSError as error:
            if not is_network_trouble(error):
                raise
            raise self.lose(error) from None

    def lose(self, error: OSError) -> Failure:
        line = self._lifeline
        text = f"rank {line.rank} lost its data connection to the server: {error}"
        cause = line.await_cause(GRACE) or Cause("lost", text, line.hosts)
        return Failure(line.fail(cause, patience=0))

    def open_answer(self, payload: Buffer) -> Message:
        """The result of a call of the store, and the changes that came with it."""
        with contextlib.suppress(ProtocolError):
            if len(answer := framing.parse(payload, len(payload))) == 2:
                return answer
        raise self.broke_the_protocol()

    def close(self) -> None:
        self.connection.close()

    def broke_the_protocol(self) -> Failure:
        line = self._lifeline
        return Failure(line.fail(line.server_loss(BROKE_THE_PROTOCOL), patience=0))


def batches(pieces: Iterable[Piece]) -> Iterable[tuple[Message, list[Buffer]]]:
    """The requests that write `pieces`, each with its payload."""
    listed: list[list[int]] = []
    payload: list[Buffer] = []
    total = 0
    for slot, writer, number, parts in pieces:
        size = sum(map(len, parts))
        listed.append([*slot, writer, number, size])
        payload += parts
        total += size
        if total >= _BATCH_BYTES or len(listed) >= _BATCH_PIECES:
            yield ["put", listed], payload
            listed, payload, total = [], [], 0
    if listed:
        yield ["put", listed], payload
