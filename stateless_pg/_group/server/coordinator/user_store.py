"""The server's side of `group.store`: one group's keys, queues and waits.

Where groups can resume, every answer also brings the asker's copy of the keys up to date. So
whatever a member has seen is in some member's copy, and the newest copy restores them all.
"""

from __future__ import annotations

import re
import struct
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.framing import Message, ProtocolError
from stateless_pg._group.protocol.messages import LONGEST_KEY, QUEUE, STILL_USABLE, VALUE
from stateless_pg._group.server.coordinator.state import Peer, Shared, Wait
from stateless_pg._group.server.coordinator.storage import OVERHEAD_BYTES, Value

MOST_BYTES = 256 << 20
_MOST_WAITS = 1024
_MOST_DELETIONS_LISTED = 1024
#: Every rank's copy is sent each change, so values up to this size are not fetched each time.
_MOST_CACHED_BYTES = 256
#: Beside values and queues: a queue's items, and each rank's last change with its result.
_ITEM, _LAST = b"i", b"r"
#: A queue's value: the numbers of its first item, and of the next to come.
_ENDS = struct.Struct("!QQ")
#: Python's `int` takes more, and reads "1_000" otherwise than torch.
_NUMBER = re.compile(rb"\s*[-+]?\d{1,64}\s*")
#: Far beyond any real count, and far enough from 64 bits that counting on is safe.
_MOST_CHANGES = 1 << 62


class UserStore:
    def __init__(self, peers: Sequence[Peer], shared: Shared) -> None:
        self._peers = peers
        self._out, self._storage, self._copied = shared.out, shared.storage, shared.resumable
        self._values: dict[bytes, Value] = {}
        self._cached: dict[bytes, bytes] = {}
        self._size = 0
        #: It rises with every change.
        self.version = 0
        #: The version at which each name last changed, oldest first. It is whole from `_horizon`.
        self._changed: dict[bytes, int] = {}
        self._horizon = 0
        #: By rank and request, each with the names that would end it.
        self._waits: dict[tuple[int, int], tuple[Wait, list[bytes]]] = {}
        self._waits_of: Counter[int] = Counter()
        self._waiters: dict[bytes, set[tuple[int, int]]] = {}

    def call(self, rank: int, serial: int, known: int, request: Message) -> bytes:
        """The result, and the changes since version `known`. A repeated `serial` is done once."""
        if not self._copied:
            return framing.pack([self._do(request), None])
        last, before = _LAST + b"%d" % rank, self.version
        done = framing.parse(self._read(last)) if last in self._values else [None, None]
        result = done[1] if done[0] == serial else self._do(request)
        if self.version != before:
            self._write(last, framing.pack([serial, result]))
        return framing.pack([result, self._changes_since(known)])

    def load(self, copy: Message) -> None:
        match copy:
            case [int(version), dict(entries)] if 0 <= version < _MOST_CHANGES and all(
                map(_is_entry, entries, entries.values())
            ):
                sizes = (len(name) + len(data) + OVERHEAD_BYTES for name, data in entries.items())
                self._storage.require(sum(sizes))
                for name, data in entries.items():
                    self._write(name, data)
                self._changed.clear()
                self.version = self._horizon = version
            case _:
                raise ProtocolError("a member's copy of the store is malformed")

    def clear(self) -> None:
        for name in list(self._values):
            self._delete(name)

    def watch(self, rank: int, wait: Wait, names: list[bytes], hopeless: Cause | None) -> None:
        ticket = rank, wait.request
        if ticket in self._waits or self._waits_of[rank] >= _MOST_WAITS:
            raise ProtocolError("a member waits for too many keys at once")
        if any(name in self._values for name in names):
            self._out.answer(self._peers[rank], wait.request)
        elif hopeless:
            self._out.refuse(self._peers[rank], wait.request, hopeless)
        else:
            self._waits[ticket] = wait, names
            self._waits_of[rank] += 1
            for name in names:
                self._waiters.setdefault(name, set()).add(ticket)

    def waits(self) -> list[tuple[int, Wait]]:
        return [(rank, wait) for (rank, _), (wait, _) in self._waits.items()]

    def expire(self, rank: int, request: int, seconds: float) -> None:
        if (rank, request) in self._waits:
            call = self._end_wait((rank, request)).call
            text = f"nothing came for {call} within {seconds:g} s{STILL_USABLE}"
            self._out.refuse(self._peers[rank], request, Cause("timeout", text))

    def leave(self, rank: int, hopeless: Cause | None) -> None:
        """`hopeless` is the error for the other ranks' waits, if this departure ends them."""
        for waiter, request in list(self._waits):
            if waiter == rank or hopeless:
                self._end_wait((waiter, request))
            if waiter != rank and hopeless:
                self._out.refuse(self._peers[waiter], request, hopeless)

    def end_waits(self) -> None:
        for ticket in list(self._waits):
            self._end_wait(ticket)

    def _do(self, request: Message) -> Any:
        values = self._values
        match request:
            case ["set", list(keys), list(data)] if _are_bytes(data) and len(keys) == len(data):
                names = [_name(VALUE, key) for key in keys]
                self._require(dict(zip(names, map(len, data), strict=True)))
                for name, each in zip(names, data, strict=True):
                    self._write(name, each)
            case ["get", list(keys)]:
                return self._get([_name(VALUE, key) for key in keys])
            case ["missing", list(keys)]:
                pairs = ((key, _name(VALUE, key), QUEUE + key) for key in keys)
                return [key for key, one, other in pairs if not (one in values or other in values)]
            case ["append", key, bytes(data)]:
                self._append(_name(VALUE, key), data)
            case ["add", key, int(amount)]:
                return self._add(_name(VALUE, key), amount)
            case ["compare_set", key, bytes(expected), bytes(desired)]:
                found = self._read(name) if (name := _name(VALUE, key)) in values else None
                if (found or b"") != expected:
                    return expected if found is None else found
                self._require({name: len(desired)})
                self._write(name, desired)
                return desired
            case ["delete", key]:
                return self._delete(_name(VALUE, key))
            case ["list"]:
                return [name[1:] for name in values if name.startswith(VALUE)]
            case ["count"]:
                return sum(name.startswith(VALUE) for name in values)
            case ["push", key, bytes(data)]:
                first, end = self._ends(key)
                self._require({_item(key, end): len(data), QUEUE + key: _ENDS.size})
                self._write(_item(key, end), data)
                self._write(QUEUE + key, _ENDS.pack(first, end + 1))
            case ["pop", key]:
                return self._pop(key)
            case ["length", key]:
                first, end = self._ends(key)
                return end - first
            case ["nothing"]:
                pass
            case _:
                raise ProtocolError("a member's request to its store is malformed")
        return None

    def _get(self, names: list[bytes]) -> list[bytes] | None:
        if not all(name in self._values for name in names):
            return None
        if sum(self._values[name].size for name in names) > MOST_BYTES:
            raise Failure(Cause("rendezvous", f"one call can get {MOST_BYTES >> 20} MiB at most"))
        found = {name: self._read(name) for name in set(names)}
        return [found[name] for name in names]

    def _append(self, name: bytes, data: bytes) -> None:
        value = self._values.get(name)
        self._require({name: len(data) + (value.size if value else 0)})
        if value:
            self._storage.extend(value, data)
            self._cached.pop(name, None)
            self._size += len(data)
            self._note_change(name)
        else:
            self._write(name, data)

    def _add(self, name: bytes, amount: int) -> int | None:
        """None if the value is no number, or the sum does not fit in 64 bits."""
        held = self._read(name) if name in self._values else b"0"
        if not _NUMBER.fullmatch(held) or not -(2**63) <= (total := amount + int(held)) < 2**63:
            return None
        self._require({name: len(str(total))})
        self._write(name, b"%d" % total)
        return total

    def _pop(self, key: bytes) -> bytes | None:
        first, end = self._ends(key)
        if _item(key, first) not in self._values:
            return None
        data = self._read(_item(key, first))
        self._delete(_item(key, first))
        if first + 1 == end:
            self._delete(QUEUE + key)
        else:
            self._write(QUEUE + key, _ENDS.pack(first + 1, end))
        return data

    def _ends(self, key: object) -> tuple[int, int]:
        name = _name(QUEUE, key)
        return _ENDS.unpack(self._read(name)) if name in self._values else (0, 0)

    def _require(self, sizes: dict[bytes, int]) -> None:
        """Refuse to give the names these sizes, unless all of them fit."""
        more = 0
        for name, size in sizes.items():
            old = self._values.get(name)
            more += size - old.size if old else size + len(name) + OVERHEAD_BYTES
        if more > 0 and self._size + more > MOST_BYTES:
            text = f"a group's store holds {MOST_BYTES >> 20} MiB at most; delete some keys"
            raise Failure(Cause("rendezvous", text))
        if more > 0:
            self._storage.require(more)

    def _read(self, name: bytes) -> bytes:
        return self._cached.get(name) or bytes(self._storage.read(self._values[name]))

    def _write(self, name: bytes, data: bytes) -> None:
        self._delete(name)
        self._values[name] = self._storage.new(data)
        if self._copied and len(data) <= _MOST_CACHED_BYTES:
            self._cached[name] = data
        self._size += len(data) + len(name) + OVERHEAD_BYTES
        self._storage.used += len(name)
        self._note_change(name)
        for rank, request in list(self._waiters.get(name, ())):
            self._end_wait((rank, request))
            self._out.answer(self._peers[rank], request)

    def _delete(self, name: bytes) -> bool:
        if value := self._values.pop(name, None):
            self._size -= value.size + len(name) + OVERHEAD_BYTES
            self._storage.used -= len(name)
            self._storage.free(value)
            self._cached.pop(name, None)
            self._note_change(name)
        return bool(value)

    def _note_change(self, name: bytes) -> None:
        self.version += 1
        if self._copied:
            self._changed.pop(name, None)
            self._changed[name] = self.version
            if len(self._changed) > 2 * len(self._values) + _MOST_DELETIONS_LISTED:
                self._changed.clear()
                self._horizon = self.version

    def _changes_since(self, known: int) -> Message | None:
        """The version, whether this is all there is, and each name's value, or None if deleted."""
        if known == self.version:
            return None
        whole, names = known < self._horizon, []
        for name in self._values if whole else reversed(self._changed):
            if not whole and self._changed[name] <= known:
                break
            names.append(name)
        changes = {name: self._read(name) if name in self._values else None for name in names}
        return [self.version, whole, changes]

    def _end_wait(self, ticket: tuple[int, int]) -> Wait:
        wait, names = self._waits.pop(ticket)
        self._waits_of[ticket[0]] -= 1
        for name in names:
            self._waiters[name].discard(ticket)
            if not self._waiters[name]:
                del self._waiters[name]
        return wait


def names_of(kinds: bytes, key: bytes) -> list[bytes]:
    return [_name(kind, key) for kind in (VALUE, QUEUE) if kind in kinds]


def _name(kind: bytes, key: object) -> bytes:
    if type(key) is not bytes or len(key) > LONGEST_KEY:
        raise ProtocolError("a member named a malformed key")
    return kind + key


def _item(key: bytes, number: int) -> bytes:
    return b"%b%d/%b" % (_ITEM, number, key)


def _is_entry(name: object, data: object) -> bool:
    """Whether a store could have held it."""
    if type(name) is not bytes or type(data) is not bytes:
        return False
    if name.startswith(QUEUE):
        first, end = _ENDS.unpack(data) if len(data) == _ENDS.size else (0, 0)
        return bool(first < end < _MOST_CHANGES)
    return not name.startswith(_LAST) or len(framing.parse(data)) == 2


def _are_bytes(items: list[Any]) -> bool:
    return all(type(item) is bytes for item in items)
