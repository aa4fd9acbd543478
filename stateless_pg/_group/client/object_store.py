"""How encoded objects lie in the store.

Each message has a *slot*, a key that is never used twice. Every writer appends one record to it:
its rank, the size, a signature if there is a token, and the bytes themselves if they are few.
Larger messages follow in chunk keys. So an all-gather of small objects is one read for each rank.
"""

from __future__ import annotations

import contextlib
import hmac
import queue
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence

from stateless_pg._codec import MAX_MESSAGE_BYTES
from stateless_pg._core.deadline import SLICE
from stateless_pg._core.failure import Cause, Failure
from stateless_pg._os.address import Endpoint
from stateless_pg._os.sockets import Check
from stateless_pg._os.threads import Thread
from stateless_pg._store.client import Buffer, StoreClient, ValueSizeError, allocate

_HEADER = struct.Struct("<IQ")
_INLINE_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 21
_GROWTH = 16
_SIGNATURE_BYTES = 32
#: Asynchronous calls share so many connections, however many ranks they are for.
_SHARED_CONNECTIONS = 8


class ObjectStore:
    """One member's access to its group's keys. A connection serves one thread at a time."""

    def __init__(
        self, client: StoreClient, endpoint: Endpoint, group_id: str, rank: int, key: bytes | None
    ) -> None:
        self.endpoint = endpoint
        self._idle: queue.SimpleQueue[StoreClient] = queue.SimpleQueue()
        self._idle.put(client)
        self._connections = 1
        #: The connection of the last `post`, as only that one can confirm it.
        self._posting: StoreClient | None = None
        self._closed = False
        self._prefix = group_id + "/"
        self._rank = rank
        self._key = key
        self._signature_bytes = _SIGNATURE_BYTES if key else 0

    def write(self, messages: Mapping[str, Sequence[Buffer]], check: Check) -> list[str]:
        """Store a message in each slot, and return the keys used."""
        keys = list(messages)
        with self._connection(check) as client:
            for slot, parts in messages.items():
                size = sum(map(len, parts))
                record: list[Buffer] = [_HEADER.pack(self._rank, size)]
                record.append(self._sign(slot, self._rank, parts))
                if size <= _INLINE_BYTES:
                    record += parts
                else:
                    for index, chunk in enumerate(_chunks(parts)):
                        check()
                        keys.append(_chunk_key(slot, self._rank, index))
                        client.append(self._prefix + keys[-1], chunk, check)
                client.append(self._prefix + slot, record, check)
            client.flush(check)
        return keys

    def post(self, slot: str, parts: Sequence[Buffer], room: int, check: Check) -> int:
        """Send a record off without waiting for the store, and return its size.

        One that is over `room` is not sent, and 0 returned. Otherwise `end_post` must follow.
        """
        size = sum(map(len, parts))
        if _HEADER.size + self._signature_bytes + size > room:
            return 0
        signature = self._sign(slot, self._rank, parts) if self._key else b""
        record = b"".join([_HEADER.pack(self._rank, size), signature, *parts])
        self._posting = self._borrow(check)
        self._posting.post(self._prefix + slot, record, check)
        return len(record)

    def confirm_post(self, check: Check) -> None:
        if self._posting:
            self._posting.flush(check)

    def end_post(self, in_step: bool) -> None:
        client, self._posting = self._posting, None
        if client and in_step:
            self._give_back(client)
        elif client:
            self._discard(client)

    def read(
        self, slot: str, writers: Sequence[int], skip: int | None, check: Check
    ) -> dict[int, Buffer]:
        """The message of each of `writers` but `skip`, verified."""
        most = len(writers) * (_HEADER.size + self._signature_bytes + _INLINE_BYTES)
        with self._connection(check) as client:
            value = client.get(self._prefix + slot, most, check)
        return self.open(slot, value, writers, skip, check)

    def open(
        self, slot: str, value: Buffer, writers: Sequence[int], skip: int | None, check: Check
    ) -> dict[int, Buffer]:
        """The same, from the slot's value."""
        messages: dict[int, Buffer] = {}
        at, head, length = 0, _HEADER.size + self._signature_bytes, len(value)
        while at + head <= length:
            writer, size = _HEADER.unpack_from(value, at)
            start = at + head
            at = start + size if size <= _INLINE_BYTES else start
            if at > length or size > MAX_MESSAGE_BYTES or writer in messages:
                raise _altered()
            body = value[start:at]
            if size > _INLINE_BYTES and writer != skip:
                body = self._read_chunks(slot, writer, size, check)
            if self._key and writer != skip:
                signature = value[start - _SIGNATURE_BYTES : start]
                if not hmac.compare_digest(signature, self._sign(slot, writer, [body])):
                    raise _tampered(f"the object from rank {writer} has a wrong signature")
            messages[writer] = body
        if at != length or sorted(messages) != list(writers):
            raise _altered()
        messages.pop(-1 if skip is None else skip, None)
        return messages

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(queue.Empty):
            while True:
                self._discard(self._idle.get_nowait())

    def _read_chunks(self, slot: str, writer: int, size: int, check: Check) -> memoryview:
        body = allocate(0)
        with self._connection(check) as client:
            for index, start in enumerate(range(0, size, _CHUNK_BYTES)):
                check()
                if start == len(body):
                    body, read = allocate(_room(size, index)), body
                    body[:start] = read
                key = self._prefix + _chunk_key(slot, writer, index)
                client.get_into(key, body[start : start + _CHUNK_BYTES], check)
        return body

    def _sign(self, slot: str, writer: int, parts: Sequence[Buffer]) -> bytes:
        """Covers the group, the slot and the writer, so a copy is valid nowhere else."""
        if not self._key:
            return b""
        signature = hmac.new(self._key, f"{slot} {writer}\0".encode(), "sha256")
        for chunk in _chunks(parts):  # in pieces, as one long call cannot be interrupted
            for part in chunk:
                signature.update(part)
        return signature.digest()

    @contextlib.contextmanager
    def _connection(self, check: Check) -> Iterator[StoreClient]:
        client = self._borrow(check)
        try:
            yield client
        except BaseException as error:
            self._discard(client)
            if isinstance(error, ValueSizeError):
                raise _altered() from None
            raise
        self._give_back(client)

    def _borrow(self, check: Check) -> StoreClient:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            ours = isinstance(threading.current_thread(), Thread)
        while ours and self._connections >= _SHARED_CONNECTIONS:
            with contextlib.suppress(queue.Empty):
                return self._idle.get(timeout=2 * SLICE)
            check()
        self._connections += 1
        try:
            return StoreClient(self.endpoint, check)
        except BaseException:
            self._connections -= 1
            raise

    def _discard(self, client: StoreClient) -> None:
        client.close()
        self._connections -= 1

    def _give_back(self, client: StoreClient) -> None:
        self._idle.put(client)
        if self._closed:
            self.close()


def _room(size: int, chunks_read: int) -> int:
    """A size is only a claim, so memory grows with what has really come.

    The stages are counted down from the full size, so that the last copy is a small part of it.
    """
    chunks = -(-size // _CHUNK_BYTES)
    while chunks > max(2, _GROWTH * chunks_read):
        chunks = -(-chunks // _GROWTH)
    return min(size, chunks * _CHUNK_BYTES)


def _chunk_key(slot: str, writer: int, index: int) -> str:
    return f"{slot}/{writer}.{index}"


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


def _altered() -> Failure:
    return _tampered("an object is missing from the store, or was altered")


def _tampered(what: str) -> Failure:
    return Failure(Cause("corrupt", f"{what}; something other than a member wrote to the store"))
