"""The server's values. Only it talks to the store, so it knows every key and every size."""

from __future__ import annotations

import itertools
import secrets
from typing import Protocol

from stateless_pg._core.failure import Cause, Failure
from stateless_pg._group.protocol.framing import Buffer
from stateless_pg._group.protocol.messages import ANY, COLLECTIVES, RECORD, Slot

#: What a value counts for beside its bytes, for its entries here and in the store.
OVERHEAD_BYTES = 512
#: Most objects are taken soon after they are written, and so need never be copied to the store.
_UNWRITTEN_BYTES = 32 << 20
#: Several ranks read the same chunk at about the same time.
_RECENT_BYTES = 16 << 20


class Store(Protocol):
    def append(self, key: int, data: Buffer) -> None: ...

    def get(self, key: int, size: int) -> Buffer: ...

    def expect(self, key: int, size: int) -> None:
        """The next `get` is likely to be this one."""

    def delete(self, key: int, size: int) -> None: ...


class Value:
    __slots__ = ("key", "size")

    def __init__(self, key: int) -> None:
        self.key, self.size = key, 0


class _Cache(dict[Value, Buffer]):
    """Oldest first."""

    footprint = 0

    def add(self, value: Value, data: Buffer) -> None:
        self[value] = data
        self.footprint += _footprint(data)

    def take(self, value: Value) -> Buffer | None:
        if (data := self.pop(value, None)) is not None:
            self.footprint -= _footprint(data)
        return data


class Storage:
    def __init__(self, store: Store, limit: int) -> None:
        self.limit = limit
        self.used = 0
        #: What the store has yet to be given. The owner calls `write_back` before long.
        self.unwritten = _Cache()
        self._recent = _Cache()
        self._store = store
        # Another user of this host may have written to the store before its port was closed.
        self._keys = itertools.count(secrets.randbits(63))

    def require(self, size: int) -> None:
        if self.used + size > self.limit:
            text = (
                f"the server's store is full, with {self.used:,} bytes of the {self.limit:,} that "
                "it may hold; let receivers catch up, or raise STATELESS_PG_STORE_MIB there"
            )
            raise Failure(Cause("rendezvous", text))

    def new(self, data: Buffer, read_soon: bool = False) -> Value:
        value = Value(next(self._keys))
        self.used += OVERHEAD_BYTES
        # It takes no other's place, as an object's first chunks are the first to be read.
        if read_soon and self.unwritten.footprint + _footprint(data) <= _UNWRITTEN_BYTES:
            self.unwritten.add(value, data)
            value.size = len(data)
            self.used += len(data)
        else:
            self.extend(value, data)
        return value

    def extend(self, value: Value, data: Buffer) -> None:
        self._write(value)
        self._recent.take(value)
        self._store.append(value.key, data)
        value.size += len(data)
        self.used += len(data)

    def write_back(self) -> None:
        for value in list(self.unwritten):
            self._write(value)

    def read(self, value: Value, for_many: bool = False) -> Buffer:
        if (data := self.unwritten.get(value, self._recent.get(value))) is None:
            data = self._store.get(value.key, value.size)
            if for_many:
                self._recent.add(value, data)
                while self._recent.footprint > _RECENT_BYTES:
                    self._recent.take(next(iter(self._recent)))
        return data

    def read_ahead(self, value: Value) -> None:
        """So that the store copies the next chunk while a member takes this one."""
        if value not in self.unwritten and value not in self._recent:
            self._store.expect(value.key, value.size)

    def free(self, value: Value) -> None:
        if self.unwritten.take(value) is None:
            self._store.delete(value.key, value.size)
            self._recent.take(value)
        self.used -= value.size + OVERHEAD_BYTES

    def _write(self, value: Value) -> None:
        if (data := self.unwritten.take(value)) is not None:
            self._store.append(value.key, data)


def _footprint(data: Buffer) -> int:
    """A view keeps all of what it is a part of."""
    return memoryview(memoryview(data).obj).nbytes + OVERHEAD_BYTES


class _Parcel:
    """All that was written for one collective or message."""

    __slots__ = ("recorded", "values")

    def __init__(self) -> None:
        #: By destination, writer and index. A slot's records are one value, whose writer is `ANY`.
        self.values: dict[tuple[int, int, int], Value] = {}
        #: The destination and writer of each record.
        self.recorded: set[tuple[int, int]] = set()


class Parcels:
    """One group's objects. Writing a piece again changes nothing."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._parcels: dict[Slot, _Parcel] = {}

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._parcels

    def slots(self) -> list[Slot]:
        """A collective is listed once, with `ANY` as its destination."""
        return list(self._parcels)

    def put(self, slot: Slot, writer: int, index: int, data: Buffer) -> None:
        home, dst = _home(slot), slot[2]
        parcel = self._parcels.get(home) or self._parcels.setdefault(home, _Parcel())
        if index == RECORD:
            if (dst, writer) in parcel.recorded:
                return
            parcel.recorded.add((dst, writer))
            writer, data = ANY, bytes(data)  # a view would keep the chunks that came with it
        if not (value := parcel.values.get((dst, writer, index))):
            parcel.values[dst, writer, index] = self._storage.new(data, read_soon=True)
        elif index == RECORD:
            self._storage.extend(value, data)

    def get(self, slot: Slot, writer: int, index: int) -> Buffer:
        """Empty if it is not there."""
        parcel = self._parcels.get(_home(slot))
        value = parcel.values.get((slot[2], writer, index)) if parcel else None
        if not (parcel and value):
            return b""
        data = self._storage.read(value, for_many=slot[2] == ANY)
        if following := parcel.values.get((slot[2], writer, index + 1)):
            self._storage.read_ahead(following)
        return data

    def whole(self, slot: Slot, most: int) -> bytes | None:
        """A collective's records, if that is all there is to it and they are small."""
        parcel = self._parcels.get(slot)
        value = parcel.values.get((ANY, ANY, RECORD)) if parcel else None
        if parcel and value and len(parcel.values) == 1 and value.size <= most:
            return bytes(self._storage.read(value))
        return None

    def writers(self, slot: Slot) -> set[int]:
        parcel = self._parcels.get(slot)
        return {writer for _, writer in parcel.recorded} if parcel else set()

    def spend(self, slot: Slot) -> None:
        if parcel := self._parcels.pop(slot, None):
            for value in parcel.values.values():
                self._storage.free(value)


def _home(slot: Slot) -> Slot:
    return (COLLECTIVES, slot[1], ANY) if slot[0] == COLLECTIVES else slot
