"""The server's limits. Garbage, or a client that stalls, costs only its own connection."""

import contextlib
import random
import resource
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stateless_pg import PeerLostError, RendezvousError, RendezvousServer
from stateless_pg._group.server import event_loop
from stateless_pg._group.server.coordinator import coordinator
from tests.support import DEADLINE, caught, eventually, raw
from tests.support.groups import expect, fails, join, serve, status
from tests.support.raw import RawClient


@pytest.fixture
def server():
    """With a bystander, whose group must still work when the test is over."""
    with RendezvousServer() as started, join(started.address, 0, 1, "bystander") as bystander:
        yield started
        assert bystander.all_gather_obj("unharmed", timeout=5) == ["unharmed"]


GARBAGE = {
    "http": b"GET / HTTP/1.1\r\n\r\n",
    "noise": random.Random(0).randbytes(3000),
    "another version": b"SPG\0\0\1",
    "a frame over the handshake's limit": raw.PREAMBLE + struct.pack("!I", 4097),
    "an empty frame": raw.PREAMBLE + bytes(4),
    "not msgpack": raw.PREAMBLE + b"\0\0\0\1\xc1",
    "not a list": raw.PREAMBLE + raw.frame({"hello": 1}),
    "a list that claims 4 billion items": raw.PREAMBLE + b"\0\0\0\5\xdd\xff\xff\xff\xff",
    "deep nesting": raw.PREAMBLE + struct.pack("!I", 4000) + b"\x91" * 4000,
    "a bad greeting": raw.PREAMBLE + raw.frame(["hello", b"", b"", {}]),
}


@pytest.mark.parametrize("kind", GARBAGE)
def test_garbage_gets_its_connection_closed(server, kind):
    with RawClient(server.address) as client:
        client.socket.settimeout(5)  # so it is not the handshake's own limit that closes it
        client.socket.sendall(GARBAGE[kind])
        assert client.rest() == []


@pytest.mark.parametrize("kind", ["http", "noise", "an oversized payload", "an unknown request"])
def test_garbage_on_a_data_connection_is_lost_to_its_own_group_only(server, kind):
    garbage = GARBAGE | {
        "an oversized payload": struct.pack("!II", 1, (16 << 20) + 1) + b"\x90",
        "an unknown request": raw.data_frame(["list"]),
    }
    with RawClient(server.address) as line, RawClient(server.address) as data:
        line.hello()
        data.hello_as_data_of(line)
        line.send("join", "job", 2, 1)
        with join(server.address, 0, 2) as group:
            data.socket.sendall(garbage[kind])
            expect(caught(group.barrier), PeerLostError, [1], "broke the protocol")


def test_a_member_that_sends_an_oversized_frame_is_lost_to_its_own_group_only(server):
    with RawClient(server.address) as client:
        client.hello()
        client.send("join", "job", 2, 1)
        with join(server.address, 0, 2) as group:
            client.socket.sendall(struct.pack("!I", (1 << 20) + 1))
            expect(caught(group.barrier), PeerLostError, [1], "broke the protocol")


_NUMBERS = st.sampled_from([-1, 0, 0, 0, 1, 2**64 - 1, True])
_FIELDS = {
    int: _NUMBERS,
    float: st.floats(),
    str: st.sampled_from(["", "barrier", "x" * 400_000]),
    bool: st.booleans(),
    bytes: st.sampled_from([b"", b"k", b"kq", bytes(20_000)]),
    list: st.lists(_NUMBERS | st.sampled_from(["key", "lost", None, [], {}]), max_size=4),
}
_SHAPES = {
    "join": (str, int, int),
    "subgroup": (str, int, list),
    "enlist": (str,),
    "grow": (str, int, int, int),
    "arrive": (str, bool, bytes),
    "read": (),
    "room": (int, int, int),
    "send": (int, int, int, int),
    "recv": (int, int, str),
    "rival": (str, float),
    "calls": (int, int, int, list, list),
    "say": (int, list),
    "unwatch": (),
    "took": (int, int),
    "await": (int, bytes, bytes, str),
    "expire": (int, float),
    "fail": (list,),
    "watch": (),
    "mark": (int, int),
    "retire": (int, int, list, list),
    "stalled": (int, int, str, float),
    "waiting": (str, float, list),
}
_MESSAGES = st.one_of(
    *(st.tuples(st.just(kind), *map(_FIELDS.get, shape)) for kind, shape in _SHAPES.items())
)


def test_no_sequence_of_messages_stops_the_server_or_its_status(server):
    @settings(max_examples=200)
    @given(st.booleans(), st.lists(_MESSAGES, max_size=5))
    def check(joins, messages):
        with RawClient(server.address) as client, contextlib.suppress(ConnectionError):
            client.hello()
            for message in [("join", "job", 1, 0)] * joins + messages:
                client.send(*message)
            assert status(server.address)[0]["name"] == "bystander"
            client.send("bye", "done")
            client.rest()
        assert [group["name"] for group in status(server.address)] == ["bystander"]

    check()


def test_a_wait_of_no_sensible_length_is_refused(server):
    with RawClient(server.address) as client:
        client.hello()
        client.send("join", "job", 1, 0)
        client.receive()
        client.send("waiting", "all_reduce", float("nan"), [0])  # JSON could not show it
        client.send("send", 2, 0, 1, 4096)
        assert client.receive() is None


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [(("n" * 256, 1, 0), "255"), (("job", 16385, 0), "16384"), (("job", 2, 2), "rank below")],
)
def test_names_and_sizes_over_the_limit_are_refused_with_the_limit(server, fields, phrase):
    with RawClient(server.address) as client:
        client.hello()
        client.send("join", *fields)
        kind, _, cause = client.receive()
    assert kind == "error" and phrase in cause[1]


def test_groups_over_the_limit_are_refused_until_one_ends(server, monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_GROUPS", 2)
    with join(server.address, 0, 1) as group:
        expect(caught(join, server.address, 0, 1, "more"), RendezvousError, None, "2 groups")
        fails(RendezvousError, group.subgroup, [0])
    join(server.address, 0, 1, "more").close()


def test_a_full_server_still_lets_a_group_shrink(server, monkeypatch):
    monkeypatch.setattr(coordinator, "MAX_GROUPS", 2)
    with join(server.address, 0, 1) as group, group.shrink() as shrunk:
        assert shrunk.parent_ranks == [0]


@pytest.mark.parametrize("stage", ["silent", "mid-frame", "greeted"])
def test_a_stalled_handshake_is_closed_in_time_and_delays_nobody(server, monkeypatch, stage):
    monkeypatch.setattr(event_loop, "HANDSHAKE_SECONDS", 0.5)
    with RawClient(server.address) as client:
        if stage == "greeted":
            client.hello()
        elif stage == "mid-frame":
            client.socket.sendall(raw.PREAMBLE + b"\0\0\0\x09\x91")
        join(server.address, 0, 1).close()
        client.socket.settimeout(5)
        assert client.rest() == []


def serve_with_few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    serve()


def test_a_flood_of_handshakes_evicts_the_oldest_and_keeps_no_member_out(crowd):
    address = crowd.start(serve_with_few_descriptors).hear()
    with contextlib.ExitStack() as flood:
        oldest = flood.enter_context(RawClient(address))
        for _ in range(300):
            flood.enter_context(socket.create_connection(oldest.socket.getpeername(), DEADLINE))
        with join(address, 0, 1, timeout=5) as group:
            assert group.all_gather_obj("in") == ["in"]
        oldest.socket.settimeout(1)
        assert oldest.rest() == []


def test_a_group_too_large_for_the_descriptor_limit_is_told_how_to_raise_it(crowd):
    address = crowd.start(serve_with_few_descriptors).hear()
    expect(caught(join, address, 0, 200), RendezvousError, None, "ulimit -n")


def test_a_member_that_never_reads_is_dropped(server, monkeypatch):
    monkeypatch.setattr(event_loop, "MAX_UNSENT_BYTES", 1 << 16)
    with RawClient(server.address) as client:
        client.hello()
        client.send("join", "deaf", 1, 0)
        client.receive()
        refused = (raw.frame(["recv", 2, 0, "recv_obj"]) + raw.frame(["expire", 2, 1.0])) * 1000
        with pytest.raises(ConnectionError):
            for _ in range(2000):
                client.socket.sendall(refused)
        eventually(lambda: len(status(server.address)) == 1)
