"""`group.store`: a torch `Store` whose calls go to the group's server, and wait on its lifeline."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from torch.distributed import DistStoreError, QueueEmptyError

from stateless_pg._core.call import Call
from stateless_pg._core.deadline import Deadline, Timeout, for_torch, to_seconds
from stateless_pg._core.failure import Failure
from stateless_pg._core.text import clip
from stateless_pg._group.client.member import Member
from stateless_pg._group.protocol import framing
from stateless_pg._group.protocol.messages import LONGEST_KEY, MOST_WRITTEN_BYTES, QUEUE, VALUE
from stateless_pg._store.torch_store import ServedStore
from stateless_pg.errors import GroupTimeoutError

Text = str | bytes | bytearray

#: With no answer to one of these, neither making it again nor going on without it is safe.
_UNREPEATABLE = ("add", "append", "push", "pop")
_WRITES = ("set", "compare_set", "delete", *_UNREPEATABLE)


class StoreTimeoutError(GroupTimeoutError, DistStoreError):
    """Code that was written for torch's stores catches the second."""


class GroupStore(ServedStore):
    """torch's C++ code calls these methods only for as long as the group keeps this object."""

    def __init__(self, member: Member, seconds: float) -> None:
        super().__init__()
        self._member = member
        self.set_timeout(for_torch(seconds))

    def set(self, key: Text, value: Text) -> None:
        self._once("set", "set", [_key(key)], [_bytes(value)])

    def multi_set(self, keys: Iterable[Text], values: Iterable[Text]) -> None:
        names, data = _keys(keys), [_bytes(value) for value in values]
        if len(names) != len(data):
            raise ValueError(f"multi_set was given {len(names)} keys and {len(data)} values")
        self._once("multi_set", "set", names, data)

    def append(self, key: Text, value: Text) -> None:
        self._once("append", "append", _key(key), _bytes(value))

    def add(self, key: Text, value: int) -> int:
        amount = operator.index(value)
        fits = -(2**63) <= amount < 2**63
        total: int | None = self._once("add", "add", _key(key), amount) if fits else None
        if total is None:
            raise ValueError(f"cannot add {amount} to {key!r}: the sum is no 64-bit integer")
        return total

    def compare_set(self, key: Text, expected_value: Text, desired_value: Text) -> bytes:
        values = _bytes(expected_value), _bytes(desired_value)
        return bytes(self._once("compare_set", "compare_set", _key(key), *values))

    def delete_key(self, key: Text) -> bool:
        return bool(self._once("delete_key", "delete", _key(key)))

    def check(self, keys: Iterable[Text]) -> bool:
        return not self._once("check", "missing", _keys(keys))

    def num_keys(self) -> int:
        return int(self._once("num_keys", "count"))

    def list_keys(self) -> list[str]:
        return [key.decode(errors="surrogateescape") for key in self._once("list_keys", "list")]

    def get(self, key: Text) -> bytes:
        return self._get("get", [_key(key)])[0]

    def multi_get(self, keys: Iterable[Text]) -> list[bytes]:
        return self._get("multi_get", _keys(keys))

    def wait(self, keys: Iterable[Text], timeout: Timeout | None = None) -> None:
        names = _keys(keys)
        with self._call("wait", timeout) as deadline:
            while names and (names := self._ask(deadline, "missing", names)):
                self._await("wait", VALUE + QUEUE, names.pop(), deadline)

    def queue_push(self, key: Text, value: Text) -> None:
        self._once("queue_push", "push", _key(key), _bytes(value))

    def queue_pop(self, key: Text, block: bool = True) -> bytes:
        name = _key(key)
        with self._call("queue_pop") as deadline:
            while (value := self._ask(deadline, "pop", name)) is None and block:
                self._await("queue_pop", QUEUE, name, deadline)
        if value is None:
            raise QueueEmptyError(f"the queue {key!r} is empty")
        return bytes(value)

    def queue_len(self, key: Text) -> int:
        return int(self._once("queue_len", "length", _key(key)))

    def host_and_port(self) -> tuple[str, int]:
        endpoint = self._member.endpoint
        return endpoint.numeric_host(), endpoint.port

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> GroupStore:
        """Itself, as one thread's wait holds up no other."""
        return self

    # The names by which torch's C++ code, such as `PrefixStore`, looks for these two.
    deleteKey, getNumKeys = delete_key, num_keys

    def _get(self, name: str, keys: list[bytes]) -> list[bytes]:
        with self._call(name) as deadline:
            while (values := self._ask(deadline, "get", keys)) is None:
                for key in self._ask(deadline, "missing", keys) or keys:
                    self._await(name, VALUE, key, deadline)
            return list(values)

    def _once(self, name: str, *request: Any) -> Any:
        with self._call(name) as deadline:
            return self._ask(deadline, *request)

    def _ask(self, deadline: Deadline, *request: Any) -> Any:
        packed = framing.pack(list(request))
        if len(packed) > MOST_WRITTEN_BYTES:
            raise ValueError(
                f"one call of a group's store takes {MOST_WRITTEN_BYTES >> 20} MiB at most, not "
                f"{len(packed):,} bytes; append the rest, or use send_obj"
            )
        member = self._member
        try:
            result = member.data.call_store(packed, member.store_check(deadline, writing=False))
        except Failure as failure:
            if failure.cause.kind == "timeout" and request[0] in _UNREPEATABLE:
                raise Failure(member.lifeline.fail(failure.cause, patience=0)) from None
            raise
        if not _answers(request, result):
            raise member.data.broke_the_protocol()
        if request[0] in _WRITES:
            member.note_stored()
        return result

    def _await(self, name: str, kinds: bytes, key: bytes, deadline: Deadline) -> None:
        call = clip(f"store.{name}({key[:200].decode(errors='replace')!r})")
        self._member.lifeline.request("await", deadline, kinds, key, call)

    @contextmanager
    def _call(self, name: str, timeout: Timeout | None = None) -> Iterator[Deadline]:
        """Unlike the group's other calls, these go on once it is broken, until they must wait."""
        member, given = self._member, self.timeout if timeout is None else timeout  # type: ignore[attr-defined]
        deadline = Deadline(math.inf if given == timedelta(0) else to_seconds(given))
        try:
            cause = member.lifeline.cause
            if cause and (cause.kind == "closed" or member.lifeline.lost):
                raise Failure(member.lifeline.lost or cause)
            yield deadline
        except BaseException as error:
            try:
                Call(f"store.{name}", member.label, member).failed(error)
            except GroupTimeoutError as late:
                raise StoreTimeoutError(str(late), late.ranks) from None
            raise


def _answers(request: tuple[Any, ...], result: object) -> bool:
    match request[0], result:
        case "get", list(values) if len(values) != len(request[1]):
            return False
        case "get" | "missing" | "list", list(items):
            return all(type(item) is bytes for item in items)
        case (
            ("set" | "append" | "push" | "get" | "add" | "pop", None)
            | ("add" | "count" | "length" | "delete", int())
            | ("compare_set" | "pop", bytes())
        ):
            return True
    return False


def _bytes(text: Text) -> bytes:
    if not isinstance(text, Text):
        raise TypeError(f"a store's keys and values are str or bytes, not {type(text).__name__}")
    return text.encode(errors="surrogateescape") if isinstance(text, str) else bytes(text)


def _key(key: Text) -> bytes:
    if len(name := _bytes(key)) > LONGEST_KEY:
        raise ValueError(f"a store's key has {LONGEST_KEY:,} bytes at most, not {len(name):,}")
    return name


def _keys(keys: Iterable[Text]) -> list[bytes]:
    if isinstance(keys, Text):
        raise TypeError(f"give a list of keys, such as [{keys[:40]!r}]")
    return [_key(key) for key in keys]
