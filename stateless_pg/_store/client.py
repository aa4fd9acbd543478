"""A client for the few TCPStore requests that this package needs.

torch's own client cannot keep the failure contract: while its server is frozen, neither a timeout
nor Ctrl-C ends a call, and when the server dies it prints a C++ backtrace.
"""

from __future__ import annotations

import socket
import struct

import numpy as np

from stateless_pg._os import sockets
from stateless_pg._os.address import Endpoint
from stateless_pg._os.sockets import AT_ONCE, Check

Buffer = bytes | bytearray | memoryview

# From QueryType in torch's TCPStoreBackend.hpp. A test compares them with the installed header.
VALIDATE, GET, ADD, CHECK, DELETE_KEY, APPEND, PING = 0, 3, 4, 5, 8, 9, 13
VALIDATION_MAGIC = 0x3C85F7CE

_SIZE = struct.Struct("=Q")
_GREETING = struct.pack("=BI", VALIDATE, VALIDATION_MAGIC)
_REQUEST = struct.Struct("=BQ")
#: A request for a key that is a number, without and with the size of a value.
_NUMBERED = struct.Struct("=BQQ")
_NUMBERED_VALUE = struct.Struct("=BQQQ")
#: torch's count of the ranks that have connected. Unlike a caller's key, it has no leading slash.
_ARRIVALS = b"init/"
_NONCE = b"ping"
_BATCH_BYTES = 1 << 16
#: torch's server hangs up on a write of over 8 MiB.
_PIECE_BYTES = 4 << 20
_DELETES_AT_ONCE = 512
_MOST_SPENT_BYTES = 16 << 20
_WHOLE = int(socket.MSG_WAITALL)


def allocate(size: int) -> memoryview:
    """Unlike a bytearray, it is not zeroed first."""
    return np.empty(size, np.uint8).data


class LocalClient:
    """The server's connection to its own store, which cannot be frozen alone. So it blocks.

    Small writes wait for the next read, and deletions for `flush`.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        """The store need only be listening, and is not asked anything yet."""
        self._socket = sockets.connect(endpoint, _keep_waiting)
        self._socket.setblocking(True)
        self.endpoint = self._socket.local
        self._unsent = bytearray(_GREETING)
        #: The keys that are to be deleted.
        self.spent: list[int] = []
        self._spent_bytes = 0
        #: The key and size of a `get` that was sent ahead, and whose answer is the next to come.
        self._expected: tuple[int, int] | None = None

    def ping(self) -> None:
        self._send(bytes([PING]) + _NONCE)
        self._read(len(_NONCE))

    def append(self, key: int, data: Buffer) -> None:
        for start in range(0, len(data) or 1, _PIECE_BYTES):
            piece = memoryview(data)[start : start + _PIECE_BYTES]
            self._unsent += _NUMBERED_VALUE.pack(APPEND, _SIZE.size, key, len(piece))
            if len(self._unsent) + len(piece) < _BATCH_BYTES:
                self._unsent += piece
            else:
                self._send(b"")
                self._socket.sendall(piece, AT_ONCE)

    def get(self, key: int, size: int) -> Buffer:
        self.expect(key, size)
        self._expected = None
        answer = self._read(_SIZE.size + size)
        if _SIZE.unpack_from(answer)[0] != size:
            raise RuntimeError("the store has another value than the server wrote")
        return answer[_SIZE.size :]

    def expect(self, key: int, size: int) -> None:
        if self._expected != (key, size):
            self._discard_expected()
            self._send(_NUMBERED.pack(GET, _SIZE.size, key))
            self._expected = key, size

    def delete(self, key: int, size: int) -> None:
        self.spent.append(key)
        self._spent_bytes += size
        # Never so many at once that the answers could fill the socket.
        if len(self.spent) >= _DELETES_AT_ONCE or self._spent_bytes >= _MOST_SPENT_BYTES:
            self.flush()

    def flush(self) -> None:
        keys, self.spent, self._spent_bytes = self.spent, [], 0
        self._discard_expected()
        self._send(b"".join([_NUMBERED.pack(DELETE_KEY, _SIZE.size, key) for key in keys]))
        self._read(_SIZE.size * len(keys))

    def close(self) -> None:
        self._socket.close()

    def _discard_expected(self) -> None:
        expected, self._expected = self._expected, None
        if expected:
            self._read(_SIZE.size + expected[1])

    def _send(self, request: bytes) -> None:
        unsent, self._unsent = self._unsent + request, bytearray()
        self._socket.sendall(unsent, AT_ONCE)

    def _read(self, size: int) -> memoryview:
        rest = data = allocate(size) if size > _BATCH_BYTES else memoryview(bytearray(size))
        while rest:
            if not (count := self._socket.recv_into(rest, 0, _WHOLE)):
                raise ConnectionResetError("the store hung up")
            rest = rest[count:]
        return data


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


def _request(kind: int, key: str) -> bytes:
    # torch's client puts a slash before every key.
    name = b"/" + key.encode()
    return _REQUEST.pack(kind, len(name)) + name
