"""The records in a store's slot. An input is a byte of options, and then the slot's value."""

import functools
import struct

from stateless_pg._core.failure import Failure
from stateless_pg._group.client.object_store import ObjectStore
from stateless_pg._store.client import ValueSizeError
from tests.support.objects import pack

from .oracle import Target

_SIGNED, _SKIPS, _ONE_WRITER, _CHUNKED = 1, 2, 4, 8
_SIZES = [0, 1, 1 << 16, (1 << 16) + 1, 1 << 21, (1 << 21) + 1, 1 << 28, 1 << 32, (1 << 64) - 1]


class Store(dict):
    """Stands in for a `StoreClient`."""

    def append(self, key, parts, check):
        self[key] = self.get(key, b"") + b"".join(parts)

    def get_into(self, key, value, check):
        if len(self.get(key, b"")) != len(value):
            raise ValueSizeError
        value[:] = self[key]

    def flush(self, check):
        """Appends take effect at once."""

    def close(self):
        """There is no connection."""


def _go_on():
    """A `Check` that never gives up."""


def _mailbox(options, store, rank):
    # A key for each set of options, as what is signed under one is a forgery under another.
    return ObjectStore(store, None, "id", rank, bytes([options]) if options & _SIGNED else None)


@functools.cache
def _written(options):
    """The store after each writer has written, and what they wrote."""
    bodies = {1: pack(b"x" * 70_000 if options & _CHUNKED else {"rank": 1})}
    if not options & _ONE_WRITER:
        bodies[0] = pack({"rank": 0})
    store = Store()
    for rank, body in bodies.items():
        _mailbox(options, store, rank).write({"slot": [body]}, _go_on)
    return store, bodies


def gathered():
    """The value of an all-gather between two ranks."""
    return _written(0)[0]["id/slot"]


def single():
    """The value of a broadcast or a message from rank 1."""
    return _written(_ONE_WRITER)[0]["id/slot"]


def run(data):
    options = data[0] % 16 if data else 0
    store, bodies = _written(options)
    skip = 0 if options & _SKIPS else None
    try:
        found = _mailbox(options, store, 0).open("slot", data[1:], sorted(bodies), skip, _go_on)
    except Failure as failure:
        assert failure.cause.kind == "corrupt"
        return
    assert found.keys() == bodies.keys() - {skip}
    if options & _SIGNED:
        assert all(bytes(body) == bodies[rank] for rank, body in found.items()), "a forgery passed"


def seeds():
    return [bytes([options]) + _written(options)[0]["id/slot"] for options in range(16)]


def mutate(data, mutator):
    if mutator.one_in(10):
        return data + mutator.seed()[1:]
    if mutator.one_in(10):
        size = struct.pack("<Q", mutator.rng.choice(_SIZES))
        return data[:5] + size + data[mutator.rng.choice([13, len(data)]) :]
    return mutator.flip(data)


# A large body's first chunks need somewhere to go.
TARGET = Target(run, seeds, mutate, base_bytes=5 << 20)
