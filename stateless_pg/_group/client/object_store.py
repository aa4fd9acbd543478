"""How encoded objects lie in the store.

Each message has a *slot*, which is never used twice. Every writer adds one record to it: its rank,
the size, a signature if there is a token, and the bytes themselves if they are few. Larger messages
follow in chunks. So an all-gather of small objects is one read for each rank.
"""

from __future__ import annotations

import hmac
import struct
from collections.abc import Iterator, Mapping, Sequence

from stateless_pg._codec import MAX_MESSAGE_BYTES
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.client.data import DataLine, Piece
from stateless_pg._group.protocol.framing import MAX_PAYLOAD_BYTES, Buffer
from stateless_pg._group.protocol.messages import ANY, HANDED_BYTES, RECORD, Slot
from stateless_pg._os.sockets import Check
from stateless_pg._store.client import allocate

_HEADER = struct.Struct("<IQ")
_MOST_INLINE_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 21
_GROWTH = 16
_SIGNATURE_BYTES = 32


class ObjectStore:
    """One member's access to its group's objects."""

    def __init__(self, data: DataLine, rank: int, world_size: int, key: bytes | None) -> None:
        self._data = data
        self._rank = rank
        self._inline_bytes = _inline_bytes(world_size)
        self._key = key
        self._head_bytes = _HEADER.size + (_SIGNATURE_BYTES if key else 0)
        self._handed_bytes = min(self._inline_bytes, HANDED_BYTES - self._head_bytes)

    def write(self, messages: Mapping[Slot, Sequence[Buffer]], check: Check) -> None:
        self._data.put(self._pieces(messages), check)

    def small_record(self, slot: Slot, parts: Sequence[Buffer]) -> bytes:
        """Empty if it is too large to go with an arrival."""
        size = sum(map(len, parts))
        if size > self._handed_bytes:
            return b""
        signature = self._sign(slot, self._rank, parts) if self._key else b""
        return b"".join([_HEADER.pack(self._rank, size), signature, *parts])

    def read(
        self, slot: Slot, writers: Sequence[int], skip: int | None, check: Check
    ) -> dict[int, Buffer]:
        """The message of each of `writers` but `skip`, verified."""
        return self.open(slot, self._data.get(slot, ANY, RECORD, check), writers, skip, check)

    def open(
        self, slot: Slot, value: Buffer, writers: Sequence[int], skip: int | None, check: Check
    ) -> dict[int, Buffer]:
        """The same, from the slot's value."""
        messages: dict[int, Buffer] = {}
        at, head, length = 0, self._head_bytes, len(value)
        while at + head <= length:
            writer, size = _HEADER.unpack_from(value, at)
            start = at + head
            at = start + size if size <= self._inline_bytes else start
            if at > length or size > MAX_MESSAGE_BYTES or writer in messages:
                raise self._altered()
            body = value[start:at]
            if size > self._inline_bytes and writer != skip:
                body = self._read_chunks(slot, writer, size, check)
            if self._key and writer != skip:
                signature = value[start - _SIGNATURE_BYTES : start]
                if not hmac.compare_digest(signature, self._sign(slot, writer, [body])):
                    raise _tampered(f"the object from rank {writer} has a wrong signature")
            messages[writer] = body
        if at != length or sorted(messages) != list(writers):
            raise self._altered()
        messages.pop(-1 if skip is None else skip, None)
        return messages

    def _pieces(self, messages: Mapping[Slot, Sequence[Buffer]]) -> Iterator[Piece]:
        rank = self._rank
        for slot, parts in messages.items():
            size = sum(map(len, parts))
            record: list[Buffer] = [_HEADER.pack(rank, size), self._sign(slot, rank, parts)]
            if size <= self._inline_bytes:
                record += parts
            else:
                yield from (Piece(slot, rank, *each) for each in enumerate(_chunks(parts)))
            yield Piece(slot, rank, RECORD, record)

    def _read_chunks(self, slot: Slot, writer: int, size: int, check: Check) -> memoryview:
        body = allocate(0)
        for index, start in enumerate(range(0, size, _CHUNK_BYTES)):
            check()
            if start == len(body):
                body, read = allocate(_room(size, index)), body
                body[:start] = read
            chunk = body[start : start + _CHUNK_BYTES]
            if self._data.get(slot, writer, index, check, chunk) is not chunk:
                raise self._altered()
        return body

    def _sign(self, slot: Slot, writer: int, parts: Sequence[Buffer]) -> bytes:
        """Covers the group, the slot and the writer, so a copy is valid nowhere else."""
        if not self._key:
            return b""
        signature = hmac.new(self._key, b"%d %d %d %d\0" % (*slot, writer), "sha256")
        for chunk in _chunks(parts):  # in pieces, as one long call cannot be interrupted
            for part in chunk:
                signature.update(part)
        return signature.digest()

    def _altered(self) -> Failure:
        casualty = self._data.casualty
        return Failure(casualty) if casualty else _tampered("an object is missing, or was altered")


def copy_of(data: DataLine, slot: Slot, world_size: int, check: Check) -> list[Piece]:
    """A message's pieces as they are, or none if it has been taken meanwhile."""
    record, src = data.get(slot, ANY, RECORD, check), slot[0]
    if len(record) < _HEADER.size:
        return []
    size = _HEADER.unpack_from(record)[1]
    pieces = [Piece(slot, src, RECORD, [record])]
    for index in range(-(-size // _CHUNK_BYTES) if size > _inline_bytes(world_size) else 0):
        if not (chunk := data.get(slot, src, index, check)):
            return []
        pieces.append(Piece(slot, src, index, [chunk]))
    return pieces


def _inline_bytes(world_size: int) -> int:
    """So that the records of all ranks make one answer of a bounded size."""
    return min(_MOST_INLINE_BYTES, MAX_PAYLOAD_BYTES // world_size)


def _room(size: int, chunks_read: int) -> int:
    """A size is only a claim, so memory grows with what has really come.

    The stages are counted down from the full size, so that the last copy is a small part of it.
    """
    chunks = -(-size // _CHUNK_BYTES)
    while chunks > max(2, _GROWTH * chunks_read):
        chunks = -(-chunks // _GROWTH)
    return min(size, chunks * _CHUNK_BYTES)


def _chunks(parts: Sequence[Buffer]) -> Iterator[list[memoryview]]:
    """Regroup buffers into runs of exactly one chunk, and a shorter last one, without copying."""
    chunk: list[memoryview] = []
    room = _CHUNK_BYTES
    for part in parts:
        rest = memoryview(part)
        while rest:
            chunk.append(rest[:room])
            rest, room = rest[room:], room - len(chunk[-1])
            if not room:
                yield chunk
                chunk, room = [], _CHUNK_BYTES
    if chunk:
        yield chunk


def _tampered(what: str) -> Failure:
    return Failure(Cause("corrupt", f"{what}; something between the members changed it"))
