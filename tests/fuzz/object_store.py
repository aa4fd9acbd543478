"""The records in a store's slot. An input is a byte of options, and then the slot's value."""

import functools
import struct

from stateless_pg._core.failure import Failure
from stateless_pg._group.client.object_store import ObjectStore
from stateless_pg._group.protocol.messages import ANY, COLLECTIVES, RECORD
from tests.support.objects import pack

from .oracle import Target

SLOT = COLLECTIVES, 1, ANY
RECORDS = SLOT, ANY, RECORD

_SIGNED, _SKIPS, _ONE_WRITER, _CHUNKED = 1, 2, 4, 8
_SIZES = [0, 1, 1 << 16, (1 << 16) + 1, 1 << 21, (1 << 21) + 1, 1 << 28, 1 << 32, (1 << 64) - 1]


class Store(dict):
    """Stands in for a `DataLine`."""

    casualty = None

    def put(self, pieces, check):
        for slot, writer, number, parts in pieces:
            place = slot, ANY if number == RECORD else writer, number
            self[place] = dict.get(self, place, b"") + b"".join(parts)

    def get(self, slot, writer, number, check, into=None):
        value = dict.get(self, (slot, writer, number), b"")
        if into is None or len(into) != len(value):
            return value
        into[:] = value
        return into


def _go_on():
    """A `Check` that never gives up."""


def _mailbox(options, store, rank):
    # A key for each set of options, as what is signed under one is a forgery under another.
    return ObjectStore(store, rank, 2, bytes([options]) if options & _SIGNED else None)


@functools.cache
def _written(options):
    """The store after each writer has written, and what they wrote."""
    bodies = {1: pack(b"x" * 70_000 if options & _CHUNKED else {"rank": 1})}
    if not options & _ONE_WRITER:
        bodies[0] = pack({"rank": 0})
    store = Store()
    for rank, body in bodies.items():
        _mailbox(options, store, rank).write({SLOT: [body]}, _go_on)
    return store, bodies


def record_of(rank):
    """With no signature, of the object `{"rank": rank}`."""
    return _mailbox(0, None, rank).small_record(SLOT, [pack({"rank": rank})])


def run(data):
    options = data[0] % 16 if data else 0
    store, bodies = _written(options)
    skip = 0 if options & _SKIPS else None
    try:
        found = _mailbox(options, store, 0).open(SLOT, data[1:], sorted(bodies), skip, _go_on)
    except Failure as failure:
        assert failure.cause.kind == "corrupt"
        return
    assert found.keys() == bodies.keys() - {skip}
    if options & _SIGNED:
        assert all(bytes(body) == bodies[rank] for rank, body in found.items()), "a forgery passed"


def seeds():
    return [bytes([options]) + _written(options)[0][RECORDS] for options in range(16)]


def mutate(data, mutator):
    if mutator.one_in(10):
        return data + mutator.seed()[1:]
    if mutator.one_in(10):
        size = struct.pack("<Q", mutator.rng.choice(_SIZES))
        return data[:5] + size + data[mutator.rng.choice([13, len(data)]) :]
    return mutator.flip(data)


# A large body's first chunks need somewhere to go.
TARGET = Target(run, seeds, mutate, base_bytes=5 << 20)
