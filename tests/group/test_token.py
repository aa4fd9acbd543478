"""The token, signed objects, and pickles that nobody asked for."""

import contextlib
import os
import socket
import struct
import threading

import msgpack
import pytest

from stateless_pg import RendezvousError, RendezvousServer, StatelessError
from stateless_pg import _codec as codec
from stateless_pg._group.protocol.messages import ANY, COLLECTIVES, RECORD
from stateless_pg._os.sockets import Socket
from tests.support import DEADLINE, HOST, caught, raw, results
from tests.support.groups import (
    await_waiters,
    create,
    expect,
    fails,
    join,
    on_servers_thread,
    status,
    store_of,
)
from tests.support.raw import RawClient

TOKEN = "correct horse battery staple"


@pytest.fixture
def server():
    with RendezvousServer(token=TOKEN) as started:
        yield started


def test_the_token_comes_from_the_argument_or_the_environment(crowd, port):
    def job(rank):
        os.environ["STATELESS_PG_TOKEN"] = TOKEN if rank else "overridden"
        group = create(port, rank, 2, token=None if rank else TOKEN.encode()).subgroup([1, 0])
        return [len(each) for each in group.all_gather_obj(bytes(5 << (20 * rank)))]

    assert results(crowd.ranks(job, 2)) == [[5 << 20, 5]] * 2


@pytest.mark.parametrize(
    ("token", "phrase"), [(None, "requires a token"), ("guess", "token is wrong")]
)
def test_without_the_token_nobody_joins_lists_or_disturbs(
    crowd, server, monkeypatch, token, phrase
):
    member = crowd.start(lambda: join(server.address, 0, 2, token=TOKEN).all_gather_obj(0))
    monkeypatch.setenv("STATELESS_PG_TOKEN", TOKEN)
    await_waiters(server.address, 1)
    monkeypatch.setenv("STATELESS_PG_TOKEN", token or "")
    for outcome in (caught(join, server.address, 0, 2), caught(status, server.address)):
        expect(outcome, RendezvousError, None, phrase)
        assert outcome.seconds < 1
    with join(server.address, 1, 2, token=TOKEN) as group:
        assert group.all_gather_obj(1) == member.result() == [0, 1]


def test_a_member_with_a_token_refuses_a_server_with_none():
    with RendezvousServer() as server:
        outcome = caught(join, server.address, 0, 1, token=TOKEN)
    expect(outcome, RendezvousError, None, "the server has none")


def test_requests_made_without_a_proof_get_no_answer_and_abort_nothing(server):
    with join(server.address, 0, 1, token=TOKEN) as group:
        cause = ["aborted", "by a stranger", [0], ""]
        for request in (["status"], ["fail", cause], ["shrink", group._member.id, 0]):
            with RawClient(server.address) as stranger:
                stranger.socket.sendall(raw.PREAMBLE + raw.frame(request))
                assert stranger.rest() == []
        assert group.all_gather_obj("unharmed") == ["unharmed"]


@pytest.mark.parametrize("kind", ["lifeline", "data connection"])
@pytest.mark.parametrize("proof", ["no hello", "none", "guessed", "another connection's"])
def test_a_client_without_the_token_reads_and_writes_nothing(server, kind, proof):
    secret = TOKEN.encode()
    with RawClient(server.address) as member, RawClient(server.address) as stranger:
        overheard = raw.proof(secret, b"member", member.challenge)
        member.hello(overheard)
        member.send("join", "job", 2, 1)  # and its data connection is still to be claimed
        with join(server.address, 0, 2, token=TOKEN) as group:
            group.store.set("key", "private")
            group.send_obj("private", 1)
            requests = [
                raw.data_frame(["get", 0, 1, 1, ANY, RECORD]),
                raw.data_frame(["store", 0, 0], msgpack.packb(["set", [b"key"], [b"planted"]])),
                raw.data_frame(["put", [[1, 1, 0, 1, RECORD, 7]]], b"planted"),
            ]
            if kind == "lifeline":
                requests = [raw.frame(["status"]), raw.frame(["enlist", "job"])]
            guessed = raw.proof(b"guess", b"member", stranger.challenge)
            given = {"none": b"", "guessed": guessed}.get(proof, overheard)
            if proof == "no hello":
                requests.insert(0, raw.PREAMBLE)
            elif kind == "lifeline":
                assert stranger.hello(given)[0] == "denied"
            else:
                assert stranger.hello_as_data_of(member, given)[0] == "denied"
            with contextlib.suppress(ConnectionError):
                stranger.socket.sendall(b"".join(requests))
            assert stranger.rest() == []
            assert group.store.get("key") == b"private" and store_of(server).num_keys() == 2
            with RawClient(server.address) as data:
                data.hello_as_data_of(member, raw.proof(secret, b"member", data.challenge))
                assert b"private" in data.ask(["get", 0, 1, 1, ANY, RECORD])[1]


def test_a_proof_is_good_for_one_connection_only(server):
    with RawClient(server.address) as first, RawClient(server.address) as second:
        recorded = raw.proof(TOKEN.encode(), b"member", first.challenge)
        answer = raw.proof(TOKEN.encode(), b"server", first.challenge)
        assert first.hello(recorded)[:2] == ["welcome", answer]
        assert second.hello(recorded) == ["denied", "the token is wrong"]
        assert second.rest() == []


def test_a_server_that_echoes_the_members_proof_is_refused():
    def impostor():
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            connection.sendall(raw.PREAMBLE + raw.frame(["challenge", raw.NONCE]))
            length = int.from_bytes(stream.read(len(raw.PREAMBLE) + 4)[-4:], "big")
            proof = msgpack.unpackb(stream.read(length))[1]
            connection.sendall(raw.frame(["welcome", proof, listener.getsockname()[1]]))

    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(DEADLINE)
        thread = threading.Thread(target=impostor)
        thread.start()
        outcome = caught(join, f"{HOST}:{listener.getsockname()[1]}", 0, 1, token=TOKEN)
        thread.join()
    expect(outcome, RendezvousError, None, "could not prove")


def test_the_token_is_never_sent(monkeypatch):
    sent = []

    def send(self, data, flags):
        sent.append(bytes(data))
        return socket.socket.send(self, data, flags)

    def sendmsg(self, parts, *rest):
        sent.extend(map(bytes, parts))
        return socket.socket.sendmsg(self, parts, *rest)

    monkeypatch.setattr(Socket, "send", send)
    monkeypatch.setattr(Socket, "sendmsg", sendmsg)
    with create(0, 0, 1, token=TOKEN) as group:
        group.all_gather_obj("payload")
        group.send_obj("parcel", 0)
    traffic = b"".join(sent)
    assert all(word in traffic for word in (b"hello", b"welcome", b"payload", b"parcel"))
    assert TOKEN.encode() not in traffic


class Trap:
    """Makes a directory when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickled_record(trap, signature):
    body = b"".join(codec.encode(trap, allow_pickle=True))
    return struct.pack("<IQ", 0, len(body)) + signature + body


class Tamperer:
    """Changes what a server holds for a group of one, as something between members might."""

    def __init__(self, server, group):
        self._running = server._server
        self._parcels = self._running._loop.coordinator._groups[group._member.id].parcels

    def read(self, number, index=RECORD):
        place = (0, number, 0), ANY if index == RECORD else 0, index
        return bytes(on_servers_thread(self._running, self._parcels.get, *place))

    def write(self, slot, writer, index, data):
        on_servers_thread(self._running, self._parcels.put, slot, writer, index, data)

    def replace_first(self, record, chunk=None):
        assert self.read(1)
        on_servers_thread(self._running, self._parcels.spend, (0, 1, 0))
        for index, data in ((RECORD, record), (0, chunk)):
            if data:
                self.write((0, 1, 0), 0, index, data)


@pytest.mark.parametrize("allowed", [False, True])
def test_with_no_token_a_planted_pickle_runs_only_where_pickle_is_allowed(tmp_path, allowed):
    with RendezvousServer() as server, join(server.address, 0, 1, allow_pickle=allowed) as group:
        group.send_obj("honest", 0)
        Tamperer(server, group).replace_first(pickled_record(Trap(tmp_path / "ran"), b""))
        if allowed:
            group.recv_obj(0)
        else:
            assert "allow_pickle" in str(fails(TypeError, group.recv_obj, 0))
    assert (tmp_path / "ran").exists() == allowed


@pytest.mark.parametrize(
    "attack", ["forged", "replayed", "from another group", "chunk altered", "doubled", "deleted"]
)
def test_with_a_token_a_tampered_object_is_refused_undecoded(server, tmp_path, attack):
    trap = Trap(tmp_path / "ran")
    options = {"token": TOKEN, "allow_pickle": True}
    with join(server.address, 0, 1, **options) as group, group.subgroup([0]) as other:
        group.send_obj([trap, bytes(100_000 * (attack == "chunk altered"))], 0)
        group.send_obj(trap, 0)
        other.send_obj(trap, 0)
        tamperer = Tamperer(server, group)
        honest = tamperer.read(1)
        if attack == "chunk altered":
            chunk = bytearray(tamperer.read(1, 0))
            chunk[len(chunk) // 2] ^= 1
            tamperer.replace_first(honest, chunk)
        else:
            planted = {
                "forged": pickled_record(trap, honest[12:44]),
                "replayed": tamperer.read(2),
                "from another group": Tamperer(server, other).read(1),
                "doubled": honest * 2,
                "deleted": None,
            }
            tamperer.replace_first(planted[attack])
        found = "was altered" if attack in ("doubled", "deleted") else "wrong signature"
        expect(caught(group.recv_obj, 0), StatelessError, None, found, "changed it")
        fails(StatelessError, group.barrier)
        assert not (tmp_path / "ran").exists()
        other.recv_obj(0)
        assert (tmp_path / "ran").exists()


def test_a_record_planted_ahead_of_a_collective_is_refused(server):
    with join(server.address, 0, 1, token=TOKEN) as group:
        record = struct.pack("<IQ", 0, 1) + bytes(33)
        Tamperer(server, group).write((COLLECTIVES, 1, ANY), 1, RECORD, record)
        expect(caught(group.all_gather_obj, 1), StatelessError, None, "was altered")
