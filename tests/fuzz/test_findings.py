"""Inputs to the lifeline that it once mishandled. The codec's are among the codec's own tests."""

import gc
import struct
import tracemalloc

import msgpack
import pytest

from stateless_pg import PeerLostError, RendezvousServer, StatelessProcessGroup
from stateless_pg._core.failure import Failure
from stateless_pg._group.client.memory import Memory
from stateless_pg._group.client.object_store import ObjectStore
from stateless_pg._group.protocol import framing
from tests.support.groups import join

from . import conversations, member, object_store, script, server
from .oracle import judge


@pytest.mark.parametrize("size", [framing.MAX_HANDSHAKE_FRAME_BYTES, framing.MAX_FRAME_BYTES])
def test_false_lengths_in_a_frame_claim_no_memory(size):
    claims = (b"\xdd" + struct.pack("!I", min(size, 1 << 17))) * 800
    frame = struct.pack("!I", size) + claims.ljust(size, b"\xc1")
    parser = framing.Parser()
    assert list(parser.feed(framing.PREAMBLE)) == []
    tracemalloc.start()
    try:
        assert parser.single(frame) is None
        with pytest.raises(framing.ProtocolError, match="not valid msgpack"):
            list(parser.feed(frame))
        assert tracemalloc.get_traced_memory()[1] < 4 * size + (1 << 17)
    finally:
        tracemalloc.stop()


def test_a_stranger_s_deeply_nested_farewell_does_not_stop_the_server():
    greeting = script.Step(0, script.How.RAW, 0, framing.PREAMBLE)
    farewell = script.Step(0, script.How.FRAME, 0, b"\x92\xa3bye" + b"\x91" * 1020 + b"\0")
    server.run(script.write([greeting, farewell]))


@pytest.mark.parametrize("odd", [None, -1, 2**40, "x", [None], {}])
def test_any_field_that_a_server_sends_may_be_of_the_wrong_kind(odd):
    def variants(value):
        yield odd
        if type(value) is list:
            for at, item in enumerate(value):
                yield from ([*value[:at], new, *value[at + 1 :]] for new in variants(item))
        elif type(value) is dict:
            for key, item in value.items():
                yield from (value | {key: new} for new in variants(item))

    scripts = [script.read(seed) for seed in member.seeds()]
    status = next(steps for steps in scripts if steps[0].who == 2)
    for steps in (scripts[0], status[:5] + status[-7:-3]):
        for at, step in enumerate(steps):
            for message in (
                variants(msgpack.unpackb(step.data)) if step.how != script.How.RAW else ()
            ):
                spoilt = step._replace(data=msgpack.packb(message))
                member.run(script.write([*steps[:at], spoilt, *steps[at + 1 :]]))


def test_malformed_changes_to_the_store_break_the_group_with_an_error_of_ours(monkeypatch):
    def update_store(memory, _, real=Memory.update_store):
        real(memory, ["no changes"])

    monkeypatch.setattr(Memory, "update_store", update_store)
    with RendezvousServer(resume_within=60) as running, join(running.address, 0, 1) as group:
        for call in (lambda: group.store.set("key", "value"), group.barrier):
            with pytest.raises(PeerLostError, match="protocol"):
                call()


def test_a_record_s_forged_size_claims_no_memory():
    tracemalloc.start()
    try:
        judge(object_store.TARGET, b"\4" + struct.pack("<IQ", 1, 1 << 32))
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("chunks", [1, 2, 3, 17, 33])
def test_a_body_arrives_whole_however_often_its_memory_grows(chunks):
    body = bytes(range(251)) * ((chunks << 21) // 251)
    box, slot = ObjectStore(store := object_store.Store(), 1, 2, None), object_store.SLOT
    box.write({slot: [body]}, lambda: None)
    assert bytes(box.read(slot, [1], None, lambda: None)[1]) == body
    del store[slot, 1, chunks - 1]
    with pytest.raises(Failure, match="missing"):
        box.read(slot, [1], None, lambda: None)


SPOILT = {
    "version": script.transfer(conversations.DATA, ["load"], [2**64 - 1, {}]),
    "last result": script.transfer(conversations.DATA, ["load"], [7, {b"r0": b"\x90"}]),
    "queue": script.transfer(conversations.DATA, ["load"], [7, {b"qjobs": b"\xff" * 16}]),
    "serial": script.say(0, "kept", 0, 1, 1, 4096, 2**64 - 1),
}


@pytest.mark.parametrize("what", SPOILT)
def test_a_memory_that_no_member_could_have_does_not_stop_the_server(what):
    steps = script.read(next(seed for seed in server.seeds() if b"load" in seed))
    spoilt = SPOILT[what]
    server.run(script.write(spoilt if s.data[:7] == spoilt.data[:7] else s for s in steps))


def test_a_malformed_frame_does_not_keep_its_group_alive():
    def groups():
        gc.collect()
        return sum(type(each) is StatelessProcessGroup for each in gc.get_objects())

    before, steps = groups(), script.read(member.seeds()[0])
    joined = steps[:5] + [step for step in steps if step.who == 1]
    assert member.run(script.write([*joined, script.say(0, "nonsense")])) == [None] * 7
    assert groups() <= before
