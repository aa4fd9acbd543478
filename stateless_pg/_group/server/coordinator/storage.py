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
#: Ranks that read one object ask for each chunk at about the same time.
_REMEMBERED_READS = 4


class Store(Protocol):
    def append(self, key: int, data: Buffer) -> None: ...

    def get(self, key: int, size: int) -> Buffer: ...

    def delete(self, key: int, size: int) -> None: ...


class Value:
    __slots__ = ("key", "size")

    def __init__(self, key: int) -> None:
        self.key, self.size = key, 0


class Storage:
    def __init__(self, store: Store, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._store = store
        # Another user of this host may have written to the store before its port was closed.
        self._keys = itertools.count(secrets.randbits(63))
        self._recent: dict[Value, Buffer] = {}

    def require(self, size: int) -> None:
        if self.used + size > self.limit:
            text = (
                f"the server's store is full, with {self.used:,} bytes of the {self.limit:,} that "
                "it may hold; let receivers catch up, or raise STATELESS_PG_STORE_MIB there"
            )
            raise Failure(Cause("rendezvous", text))

    def new(self, data: Buffer) -> Value:
        value = Value(next(self._keys))
        self.used += OVERHEAD_BYTES
        self.extend(value, data)
        return value

    def extend(self, value: Value, data: Buffer) -> None:
        self._store.append(value.key, data)
        self._recent.pop(value, None)
        value.size += len(data)
        self.used += len(data)

    def read(self, value: Value, for_many: bool = False) -> Buffer:
        if (data := self._recent.get(value)) is None:
            data = self._store.get(value.key, value.size)
            if for_many:
                self._recent[value] = data
                if len(self._recent) > _REMEMBERED_READS:
                    del self._recent[next(iter(self._recent))]
        return data

    def free(self, value: Value) -> None:
        self._store.delete(value.key, value.size)
        self._recent.pop(value, None)
        self.used -= value.size + OVERHEAD_BYTES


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
            writer = ANY
        if not (value := parcel.values.get((dst, writer, index))):
            parcel.values[dst, writer, index] = self._storage.new(data)
        elif index == RECORD:
            self._storage.extend(value, data)

    def get(self, slot: Slot, writer: int, index: int) -> Buffer:
        """Empty if it is not there."""
        parcel = self._parcels.get(_home(slot))
        value = parcel.values.get((slot[2], writer, index)) if parcel else None
        return self._storage.read(value, for_many=slot[2] == ANY) if value else b""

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
