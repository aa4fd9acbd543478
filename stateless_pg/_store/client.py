"""A client for the few TCPStore requests that this package needs.

torch's own client cannot keep the failure contract: while its server is frozen, neither a timeout
nor Ctrl-C ends a call, and when the server dies it prints a C++ backtrace.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from stateless_pg._os import sockets
from stateless_pg._os.address import Endpoint
from stateless_pg._os.sockets import AT_ONCE, Check

Buffer = bytes | bytearray | memoryview

# From QueryType in torch's TCPStoreBackend.hpp. A test compares them with the installed header.
VALIDATE, GET, ADD, CHECK, DELETE_KEY, APPEND, PING = 0, 3, 4, 5, 8, 9, 13
QUEUE_POP, QUEUE_LEN, LIST_KEYS = 15, 16, 17
VALIDATION_MAGIC = 0x3C85F7CE

_SIZE = struct.Struct("=Q")
_GREETING = struct.pack("=BI", VALIDATE, VALIDATION_MAGIC)
_REQUEST = struct.Struct("=BQ")
#: torch's count of the ranks that have connected. Unlike a caller's key, it has no leading slash.
_ARRIVALS = b"init/"
_NONCE = b"ping"
_BATCH_BYTES = 1 << 16
_DELETES_AT_ONCE = 512
_POPS_AT_ONCE = 16


def allocate(size: int) -> memoryview:
    """Unlike a bytearray, it is not zeroed first."""
    return np.empty(size, np.uint8).data


class ValueSizeError(Exception):
    """A key is missing, or its value is not of a size that a member could have written."""


class StoreClient:
    """One thread's connection. After any exception it is out of step, and must be closed."""

    def __init__(self, endpoint: Endpoint, check: Check) -> None:
        self._socket = sockets.connect(endpoint, check)
        self._unsent = bytearray(_GREETING)
        try:
            self.flush(check)
        except BaseException:
            self.close()
            raise

    def append(self, key: str, parts: Sequence[Buffer], check: Check) -> None:
        """Add to a key's value, in one piece. The server refuses a piece of over 8 MiB."""
        self._unsent += _request(APPEND, key) + _SIZE.pack(sum(map(len, parts)))
        for part in parts:
            if len(part) < _BATCH_BYTES:
                self._unsent += part
            if len(part) >= _BATCH_BYTES or len(self._unsent) >= _BATCH_BYTES:
                self._send(check)
            if len(part) >= _BATCH_BYTES:
                self._socket.write(part, check)

    def post(self, key: str, value: bytes, check: Check) -> None:
        """Append a small value at once, with no word of when the server has applied it."""
        self._socket.write(_request(APPEND, key) + _SIZE.pack(len(value)) + value, check)

    def flush(self, check: Check) -> None:
        """Return once the server has applied every append, so that others may be told of them."""
        self._unsent += bytes([PING]) + _NONCE
        self._send(check)
        echo = b""
        while len(echo) < len(_NONCE):
            echo += self._socket.read_some(len(_NONCE), check)
        if echo != _NONCE:
            raise ConnectionError(f"the store answered a ping with {echo!r}")

    def get(self, key: str, most: int, check: Check) -> Buffer:
        size, head = self._ask(key, check)
        if not len(head) <= size <= most:
            raise ValueSizeError
        if size == len(head):
            return head
        value = allocate(size)
        self._fill(value, head, check)
        return value

    def get_into(self, key: str, value: memoryview, check: Check) -> None:
        size, head = self._ask(key, check)
        if not len(head) <= size == len(value):
            raise ValueSizeError
        self._fill(value, head, check)

    def close(self) -> None:
        self._socket.close()

    def _ask(self, key: str, check: Check) -> tuple[int, bytes]:
        """The value's size and first bytes. A bare GET never waits: a missing key is empty."""
        self._socket.write(_request(GET, key), check)
        head = b""
        while len(head) < _SIZE.size:
            head += self._socket.read_some(_BATCH_BYTES, check)
        return _SIZE.unpack_from(head)[0], head[_SIZE.size :]

    def _fill(self, value: memoryview, head: bytes, check: Check) -> None:
        value[: len(head)] = head
        self._socket.read_into(value[len(head) :], check)

    def _send(self, check: Check) -> None:
        unsent, self._unsent = self._unsent, bytearray()
        self._socket.write(unsent, check)


class LocalClient:
    """The server's connection to its own store, which cannot be frozen alone. So it blocks."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._socket = sockets.connect(endpoint, _keep_waiting)
        self._socket.setblocking(True)
        self._socket.sendall(_GREETING + bytes([PING]) + _NONCE, AT_ONCE)
        self._read(len(_NONCE))

    def fetch(self, key: str, size: int) -> bytes | None:
        """A small value, or None if it has another size."""
        self._socket.sendall(_request(GET, key), AT_ONCE)
        answer = self._socket.recv(_SIZE.size + size)
        if len(answer) < _SIZE.size:
            answer += self._read(_SIZE.size - len(answer))
        found, value = _SIZE.unpack_from(answer)[0], answer[_SIZE.size :]
        if found == size:
            return value if len(value) == size else value + self._read(size - len(value))
        for unread in range(found - len(value), 0, -_BATCH_BYTES):
            self._read(min(unread, _BATCH_BYTES))
        return None

    def delete(self, keys: Sequence[bytes]) -> None:
        """In few round trips, but never so many at once that the answers could fill the socket."""
        for start in range(0, len(keys), _DELETES_AT_ONCE):
            batch = keys[start : start + _DELETES_AT_ONCE]
            self._socket.sendall(b"".join([_request(DELETE_KEY, key) for key in batch]), AT_ONCE)
            self._read(_SIZE.size * len(batch))

    def list_keys(self) -> list[bytes]:
        self._socket.sendall(bytes([LIST_KEYS]), AT_ONCE)
        with self._socket.makefile("rb") as answer:
            count = _size_from(answer)
            return [answer.read(_size_from(answer)).removeprefix(b"/") for _ in range(count)]

    def empty_queue(self, name: bytes) -> None:
        """torch cannot delete one."""
        with self._socket.makefile("rb") as answer:
            self._socket.sendall(_request(QUEUE_LEN, name), AT_ONCE)
            for left in range(_size_from(answer), 0, -_POPS_AT_ONCE):
                count = min(left, _POPS_AT_ONCE)
                self._socket.sendall(_request(QUEUE_POP, name) * count, AT_ONCE)
                for _ in range(count):
                    if _size_from(answer):
                        answer.read(_size_from(answer))

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        data = bytearray(size)
        self._socket.read_into(memoryview(data), _keep_waiting)
        return bytes(data)


class GuestClient:
    """For a store that torch's clients use, on a socket that the caller has connected and closes.

    It sends nothing that torch's older, non-libuv server would hang up on.
    """

    def __init__(self, connected: sockets.Socket, check: Check) -> None:
        self._socket, self._check = connected, check
        connected.write(_GREETING, check)

    def arrive(self) -> int:
        """Be counted as torch's client is by a server that waits for workers. Returns the count."""
        return self._ask_size(_REQUEST.pack(ADD, len(_ARRIVALS)) + _ARRIVALS + _SIZE.pack(1))

    def has(self, key: str) -> bool:
        one_key = _REQUEST.pack(CHECK, 1) + _request(CHECK, key)[1:]
        return self._ask(one_key, 1) == b"\0"

    def get(self, key: str, most: int) -> bytes | None:
        """The value of a key that it `has`, or None if that is longer than `most`."""
        size = self._ask_size(_request(GET, key))
        return self._ask(b"", size) if size <= most else None

    def _ask_size(self, request: bytes) -> int:
        return int(_SIZE.unpack(self._ask(request, _SIZE.size))[0])

    def _ask(self, request: bytes, size: int) -> bytes:
        answer = bytearray(size)
        self._socket.write(request, self._check)
        self._socket.read_into(memoryview(answer), self._check)
        return bytes(answer)


def _keep_waiting() -> None:
    """A `Check` that never gives up."""


def _size_from(answer: BinaryIO) -> int:
    return int(_SIZE.unpack(answer.read(_SIZE.size))[0])


def _request(kind: int, key: str | bytes) -> bytes:
    # torch's client puts a slash before every key.
    name = b"/" + (key.encode() if isinstance(key, str) else key)
    return _REQUEST.pack(kind, len(name)) + name
