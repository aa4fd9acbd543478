"""The lifeline's framing and limits. docs/protocol.md lists its messages."""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import msgpack

VERSION = 1
MAGIC = b"SPG\x00"
#: Each side's first bytes. Their layout never changes, so any two versions can compare.
PREAMBLE = MAGIC + struct.pack("!H", VERSION)

MAX_FRAME_BYTES = 1 << 20
MAX_HANDSHAKE_FRAME_BYTES = 4096
MAX_NAME_LENGTH = 255
MAX_WORLD_SIZE = 16384

Message = list[Any]

_LENGTH = struct.Struct("!I")


class ProtocolError(ValueError):
    """The other end sent what no member or coordinator of this version would."""


class VersionError(ProtocolError):
    def __init__(self, theirs: int) -> None:
        super().__init__(f"it speaks protocol version {theirs} and this process version {VERSION}")


class _Packing(threading.local):
    """Making a packer costs more than packing a message, and threads cannot share one."""

    def __init__(self) -> None:
        self.pack = msgpack.Packer().pack


_packing = _Packing()


def frame(message: Message) -> bytes:
    body: bytes = _packing.pack(message)
    return _LENGTH.pack(len(body)) + body


class Parser:
    """Turns one connection's bytes into messages."""

    def __init__(self, limit: int = MAX_FRAME_BYTES) -> None:
        self.limit = limit
        self._buffer = bytearray()
        self._greeted = False

    def feed(self, data: bytes) -> Iterable[Message]:
        """Messages are parsed as they are taken, so that `limit` can change between two."""
        length = len(data) - _LENGTH.size
        whole = self._greeted and not self._buffer and 0 < length <= self.limit
        if whole and _LENGTH.unpack_from(data)[0] == length:  # the usual case: exactly one frame
            return (_parse(data[_LENGTH.size :]),)
        return self._split(data)

    def _split(self, data: bytes) -> Iterator[Message]:
        buffer = self._buffer
        buffer += data
        if not self._greeted and not self._take_preamble():
            return
        while len(buffer) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > self.limit:
                raise ProtocolError(f"a frame of {length} bytes is over the limit of {self.limit}")
            end = _LENGTH.size + length
            if len(buffer) < end:
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            yield _parse(body)

    def _take_preamble(self) -> bool:
        head = bytes(self._buffer[: len(PREAMBLE)])
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise ProtocolError(
                f"it is some other program, which sent {bytes(self._buffer[:32])!r}"
            )
        if len(head) < len(PREAMBLE):
            return False
        if head != PREAMBLE:
            raise VersionError(int.from_bytes(head[len(MAGIC) :], "big"))
        del self._buffer[: len(PREAMBLE)]
        self._greeted = True
        return True


def _parse(body: bytes | bytearray) -> Message:
    try:
        message = msgpack.unpackb(body, max_array_len=min(len(body), 1 << 17))
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError("a frame is not valid msgpack") from error
    if type(message) is not list:
        raise ProtocolError("a frame does not hold a list")
    return message
