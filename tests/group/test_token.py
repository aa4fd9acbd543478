"""The token, signed objects, and pickles that nobody asked for."""

import os
import socket
import struct
import threading

import msgpack
import pytest

from stateless_pg import RendezvousError, RendezvousServer, StatelessError
from stateless_pg import _codec as codec
from stateless_pg._os.sockets import Socket
from tests.support import DEADLINE, HOST, caught, raw, results
from tests.support.groups import await_waiters, create, expect, fails, join, status, store_of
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

    monkeypatch.setattr(Socket, "send", send)
    with create(0, 0, 1, token=TOKEN) as group:
        group.all_gather_obj("payload")
    traffic = b"".join(sent)
    assert all(word in traffic for word in (b"hello", b"welcome", b"payload"))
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


def slot(group, number):
    return f"{group._member.id}/m0>0#{number}"


def overwrite(store, key, value):
    assert store.check([key])
    store.set(key, value)
    assert store.get(key) == value


@pytest.mark.parametrize("allowed", [False, True])
def test_with_no_token_a_planted_pickle_runs_only_where_pickle_is_allowed(tmp_path, allowed):
    with RendezvousServer() as server, join(server.address, 0, 1, allow_pickle=allowed) as group:
        group.send_obj("honest", 0)
        overwrite(store_of(server), slot(group, 1), pickled_record(Trap(tmp_path / "ran"), b""))
        if allowed:
            group.recv_obj(0)
        else:
            assert "allow_pickle" in str(fails(TypeError, group.recv_obj, 0))
    assert (tmp_path / "ran").exists() == allowed


@pytest.mark.parametrize(
    "attack", ["forged", "replayed", "from another group", "chunk altered", "doubled", "deleted"]
)
def test_with_a_token_a_tampered_object_is_refused_undecoded(server, tmp_path, attack):
    store, trap = store_of(server), Trap(tmp_path / "ran")
    options = {"token": TOKEN, "allow_pickle": True}
    with join(server.address, 0, 1, **options) as group, group.subgroup([0]) as other:
        group.send_obj([trap, bytes(100_000 * (attack == "chunk altered"))], 0)
        group.send_obj(trap, 0)
        other.send_obj(trap, 0)
        key = slot(group, 1)
        honest = store.get(key)
        if attack == "deleted":
            assert store.delete_key(key)
        elif attack == "chunk altered":
            chunk = bytearray(store.get(f"{key}/0.0"))
            chunk[len(chunk) // 2] ^= 1
            overwrite(store, f"{key}/0.0", bytes(chunk))
        else:
            planted = {
                "forged": pickled_record(trap, honest[12:44]),
                "replayed": store.get(slot(group, 2)),
                "from another group": store.get(slot(other, 1)),
                "doubled": honest * 2,
            }
            overwrite(store, key, planted[attack])
        expect(caught(group.recv_obj, 0), StatelessError, None, "other than a member wrote")
        fails(StatelessError, group.barrier)
        assert not (tmp_path / "ran").exists()
        other.recv_obj(0)
        assert (tmp_path / "ran").exists()


def test_a_record_planted_ahead_of_a_collective_is_refused(server):
    with join(server.address, 0, 1, token=TOKEN) as group:
        store, key = store_of(server), f"{group._member.id}/c1"
        store.set(key, struct.pack("<IQ", 0, 1 << 31) + bytes(32))
        assert store.check([key])
        expect(caught(group.all_gather_obj, 1), StatelessError, None, "was altered")
