"""The framing and limits of a member's two connections. docs/protocol.md lists the messages."""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import msgpack

from stateless_pg._core.unpack import UNCHECKED_BYTES, require_items

VERSION = 2
MAGIC = b"SPG\x00"
#: Each side's first bytes. Their layout never changes, so any two versions can compare.
PREAMBLE = MAGIC + struct.pack("!H", VERSION)

MAX_FRAME_BYTES = 1 << 20
MAX_HANDSHAKE_FRAME_BYTES = 4096
#: On a data connection a frame has two lengths: that of its message, and that of the bytes after.
DATA_HEAD = struct.Struct("!II")
MAX_DATA_MESSAGE_BYTES = 1 << 16
MAX_PAYLOAD_BYTES = 16 << 20

Message = list[Any]
Buffer = bytes | bytearray | memoryview

_LENGTH = struct.Struct("!I")
_MOST_ITEMS = 1 << 17
_MALFORMED = (ValueError, TypeError, msgpack.UnpackException)
_read_length = _LENGTH.unpack_from
_unpack = msgpack.unpackb


class ProtocolError(ValueError):
    """The other end sent what no member or coordinator of this version would."""


class _Packing(threading.local):
    """Making a packer costs more than packing a message, and threads cannot share one."""

    def __init__(self) -> None:
        self.pack = msgpack.Packer().pack


_packing = _Packing()


def frame(message: Message) -> bytes:
    body: bytes = _packing.pack(message)
    return _LENGTH.pack(len(body)) + body


def data_head(message: Message, payload_bytes: int) -> bytes:
    body: bytes = _packing.pack(message)
    return DATA_HEAD.pack(len(body), payload_bytes) + body


def split_data(data: bytes) -> tuple[Message, int, bytes] | None:
    """A frame's message, its payload's size and what has come of that. None if too little has."""
    if len(data) < DATA_HEAD.size:
        return None
    length, size = DATA_HEAD.unpack_from(data)
    end = DATA_HEAD.size + length
    if length > MAX_DATA_MESSAGE_BYTES or len(data) > end + size:
        raise ProtocolError("a frame of data is too long")
    return (parse(data[DATA_HEAD.size : end]), size, data[end:]) if len(data) >= end else None


def pack(items: Message) -> bytes:
    """For a payload. A packer that is kept would keep its largest buffer too."""
    packed: bytes = msgpack.packb(items)
    return packed


class Parser:
    """Turns one connection's bytes into messages."""

    def __init__(self, limit: int = MAX_FRAME_BYTES) -> None:
        self.limit = limit
        self._buffer = bytearray()
        self._greeted = False
        #: Whether the next byte begins a frame.
        self.between_frames = False

    def single(self, data: bytes) -> Message | None:
        """The usual case: `data` is exactly one sound frame. Anything else must go to `feed`."""
        length = len(data) - 4
        if self.between_frames and 0 < length <= self.limit and _read_length(data)[0] == length:
            try:
                return parse(data[4:])
            except ProtocolError:
                return None
        return None

    def feed(self, data: bytes) -> Iterator[Message]:
        """Messages are parsed as they are taken, so that `limit` can change between two."""
        buffer = self._buffer
        buffer += data
        self.between_frames = False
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
            yield parse(body)
        self.between_frames = not buffer

    def _take_preamble(self) -> bool:
        head = bytes(self._buffer[: len(PREAMBLE)])
        if not MAGIC.startswith(head[: len(MAGIC)]):
            raise ProtocolError(
                f"it is some other program, which sent {bytes(self._buffer[:32])!r}"
            )
        if len(head) < len(PREAMBLE):
            return False
        if head != PREAMBLE:
            theirs = int.from_bytes(head[len(MAGIC) :], "big")
            raise ProtocolError(
                f"it speaks protocol version {theirs} and this process version {VERSION}"
            )
        del self._buffer[: len(PREAMBLE)]
        self._greeted = True
        return True


def parse(body: Buffer, most_items: int = _MOST_ITEMS) -> Message:
    try:
        if len(body) > UNCHECKED_BYTES:
            require_items(body)
        message = _unpack(body, max_array_len=min(len(body), most_items))
    except _MALFORMED as error:
        raise ProtocolError("a frame is not valid msgpack") from error
    if type(message) is not list:
        raise ProtocolError("a frame does not hold a list")
    return message


def rest_of(parts: Sequence[Buffer], sent: int) -> list[Buffer]:
    """What is left of `parts` once so many bytes have gone."""
    for index, part in enumerate(parts):
        if sent < len(part):
            return [memoryview(part)[sent:], *parts[index + 1 :]]
        sent -= len(part)
    return []
