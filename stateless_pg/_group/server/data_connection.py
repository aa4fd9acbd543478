"""The server's end of a member's second connection, which carries objects and `group.store`."""

from __future__ import annotations

from collections.abc import Callable

from stateless_pg._core.failure import Failure
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._os.sockets import AT_ONCE, Socket
from stateless_pg._store.client import Buffer, allocate

_FIRST_READ_BYTES = 1 << 16


class HungUp(Exception):
    """Only the lifeline says whether the member has gone."""


class DataConnection:
    def __init__(self, connected: Socket) -> None:
        self.socket = connected
        self._head = b""
        self._request: tuple[Message, memoryview] | None = None
        self._unfilled = memoryview(b"")
        self._unsent: list[Buffer] = []

    @property
    def is_writing(self) -> bool:
        return bool(self._unsent)

    def read(self, largest_payload: int) -> tuple[Message, Buffer] | None:
        """A request and its payload, once all of it has come."""
        try:
            if not self._request:
                data = self.socket.recv(_FIRST_READ_BYTES)
                if not data:
                    raise HungUp
                self._head += data
                if not (begun := framing.split_data(self._head)):
                    return None
                message, size, start = begun
                self._head = b""
                if size == len(start):
                    return message, start
                if size > largest_payload:
                    raise ProtocolError(f"{size} bytes of data are over the limit")
                payload = allocate(size)
                payload[: len(start)] = start
                self._request, self._unfilled = (message, payload), payload[len(start) :]
            if not (count := self.socket.recv_into(self._unfilled)):
                raise HungUp
        except BlockingIOError:
            return None
        except OSError:
            raise HungUp from None
        self._unfilled = self._unfilled[count:]
        if self._unfilled:
            return None
        request, self._request, self._unfilled = self._request, None, memoryview(b"")
        return request

    def answer(self, result: Callable[[], Buffer]) -> None:
        try:
            payload = result()
            self._unsent = [framing.data_head(["ok"], len(payload)), payload]
        except Failure as failure:
            self._unsent = [framing.data_head(["error", failure.cause.to_wire()], 0)]
        self.flush()

    def flush(self) -> None:
        try:
            sent = self.socket.sendmsg(self._unsent, (), AT_ONCE)
        except BlockingIOError:
            return
        except OSError:
            raise HungUp from None
        self._unsent = framing.rest_of(self._unsent, sent)
