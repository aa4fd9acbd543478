"""What was sent arrives, and nothing outlives its group."""

import dataclasses
import logging
import threading
import time

import numpy as np
import pytest
import torch

from stateless_pg import (
    AbortedError,
    GroupTimeoutError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousServer,
    register_type,
)
from stateless_pg import _codec as codec
from stateless_pg._group.client import member
from stateless_pg._group.client.object_store import ObjectStore
from stateless_pg._group.server import server
from stateless_pg._group.server.coordinator import queues
from tests.support import await_parent, caught, eventually, results, tell
from tests.support.groups import await_call, create, expect, fails, idle, join, serve, store_of


@pytest.mark.parametrize("call", ["send_obj", "broadcast_obj"])
def test_an_exit_waits_for_a_busy_receiver_and_says_why(crowd, port, capfd, monkeypatch, call):
    monkeypatch.setattr(server, "_LINGER_SECONDS", 0.05)
    monkeypatch.setattr(server, "_EXPLAIN_AFTER_SECONDS", 0.3)
    value, read = np.arange(100_000), ObjectStore.read

    def job(rank):
        logging.getLogger().handlers.clear()  # pytest's
        group = create(port, rank, 2)
        if rank == 0:
            group.send_obj(value, 1) if call == "send_obj" else group.broadcast_obj(value, 0)
            return None
        ObjectStore.read = lambda *given: await_parent() or read(*given)
        return group.recv_obj(0) if call == "send_obj" else group.broadcast_obj(None, 0)

    sender, receiver = crowd.ranks(job, 2)
    said = []
    eventually(lambda: said.append(capfd.readouterr().err) or "until rank 1 of" in "".join(said))
    assert "waits up to 30 s to exit" in "".join(said) and sender.process.exitcode is None
    receiver.resume()
    assert np.array_equal(receiver.result(), value) and sender.result() is None


def test_but_only_up_to_the_groups_timeout(crowd, port, capfd, monkeypatch):
    monkeypatch.setattr(server, "_LINGER_SECONDS", 0.05)

    def job(rank):
        logging.getLogger().handlers.clear()
        group = create(port, rank, 2, timeout=30 if rank else 1)
        if rank == 0:
            return group.send_obj("late", 1)
        idle(group)
        return caught(group.recv_obj, 0)

    receiver = crowd.start(job, 1)
    crowd.start(job, 0).result()
    assert "will not get what was sent" in capfd.readouterr().err
    receiver.hear(), receiver.resume()
    expect(receiver.result(), PeerLostError, [0])


@dataclasses.dataclass
class Job:
    step: int


def out_of_memory_once(owner, name):
    real = getattr(owner, name)

    def failing(*_, **__):
        setattr(owner, name, real)
        raise MemoryError

    setattr(owner, name, failing)


@pytest.mark.ranks(2)
def test_a_receive_that_raises_leaves_the_message_for_the_next(group):
    if group.rank == 0:
        register_type(Job)
        for message in (Job(1), "second", bytes(1 << 20), torch.arange(4.0), "last"):
            group.send_obj(message, 1)
    else:
        for _ in range(2):
            assert "register_type" in str(fails(TypeError, group.recv_obj, 0))
        register_type(Job)
        assert group.recv_obj(0) == Job(1)
        out_of_memory_once(codec, "decode")
        fails(MemoryError, group.recv_obj, 0)
        assert group.recv_obj(0) == "second"
        out_of_memory_once(ObjectStore, "_read_chunks")
        fails(MemoryError, group.recv_obj, 0)
        assert group.recv_obj(0) == bytes(1 << 20)
        fails(ValueError, group.recv, torch.zeros(1).expand(4), 0)
        assert group.recv(torch.zeros(4), 0).tolist() == [0, 1, 2, 3]
        assert group.recv_obj(0) == "last"
    group.barrier()


def test_so_does_a_tensor_that_torch_has_no_memory_for(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        if rank == 0:
            return group.send_obj(torch.ones(4), 1)
        real = torch.empty_strided
        torch.empty_strided = lambda *_, **__: torch.empty(1 << 60, dtype=torch.uint8)
        fails(MemoryError, group.recv_obj, 0)
        torch.empty_strided = real
        return group.recv_obj(0).tolist()

    assert results(crowd.ranks(job, 2)) == [None, [1.0] * 4]


@pytest.fixture
def small_limit(monkeypatch):
    for module in (member, queues):
        monkeypatch.setattr(module, "MOST_UNREAD_BYTES", 4 << 20)


def test_a_sender_waits_while_too_much_is_unread(crowd, port, small_limit):
    def job(rank):
        group = create(port, rank, 2)
        if rank == 0:
            await_parent()
            return [group.recv_obj(1)[0] for _ in range(5)]
        for number in range(3):
            group.send_obj([number, bytes(1 << 20)], 0)
        tell(caught(group.send_obj, ["never", bytes(1 << 20)], 0, timeout=0.2))
        group.send_obj([3, bytes(5 << 20)], 0)  # over the limit by itself
        group.send_obj([4], 0)
        return None

    receiver, sender = crowd.ranks(job, 2)
    expect(sender.hear(), GroupTimeoutError, [0], "was not sent", "still usable")
    await_call(port, "send_obj(dst=0)")
    receiver.resume()
    assert results([receiver, sender]) == [[0, 1, 2, 3, 4], None]


def test_small_messages_count_too_and_a_receivers_exit_ends_the_wait(crowd, port, small_limit):
    def job(rank):
        group = create(port, rank, 2)
        if rank:
            return await_parent()
        for _ in range(1024):
            group.send_obj(None, 1)
        return caught(group.send_obj, None, 1)

    sender, receiver = crowd.ranks(job, 2)
    await_call(port, "send_obj(dst=1)")
    receiver.resume()
    expect(sender.result(), PeerLostError, [1])


def test_no_key_or_queue_of_the_store_outlives_its_group():
    with RendezvousServer() as running:
        outside = store_of(running)
        with join(running.address, 0, 1) as group:
            group.store.set(b"\xff\xfe", "not UTF-8")
            group.store.set("plain", "value")
            for store, name in ((group.store, "jobs"), (group.store.clone(), "more")):
                for _ in range(40):
                    store.queue_push(name, bytes(100_000))
            assert len(group.store.queue_pop("jobs")) == 100_000
            assert outside.num_keys() >= 2 + 39 + 40
        eventually(lambda: outside.num_keys() == 0)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("fate", ["the server is killed", "the group is aborted"])
def test_a_communicator_ends_with_its_group_though_no_peer_is_late(crowd, backend, fate):
    running = crowd.start(serve)
    address = running.hear()

    def job(rank):
        group = join(address, rank, 3)
        comm = PyNcclCommunicator(group, "cpu", backend=backend)
        comm.all_reduce(tensor := torch.ones(1))
        idle(group)
        if rank == 2:
            return group.abort("enough")
        time.sleep(0.05)
        return caught(comm.send, tensor, 1) if rank == 0 else caught(comm.recv, tensor, 0)

    *pair, third = ranks = crowd.ranks(job, 3)
    [rank.hear() for rank in ranks]
    if fate == "the server is killed":
        running.kill()
        running.process.join()
    else:
        third.resume(), third.result()
    [rank.resume() for rank in pair]
    for outcome in results(pair):
        expect(outcome, PeerLostError if "killed" in fate else AbortedError)


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_ranks_go_on_sending_after_the_host_has_closed_however_late_they_are(crowd, port, backend):
    def job(rank):
        tensor = torch.tensor([rank + 7])
        with create(port, rank, 3) as group:
            comm = PyNcclCommunicator(group, "cpu", backend=backend)
            if rank:
                comm.recv(tensor, rank - 1)
                time.sleep(0.4 * (rank == 1))
            if rank < 2:
                comm.send(tensor, rank + 1)
        eventually(lambda: threading.active_count() == 1)
        return tensor.item()

    assert results(crowd.ranks(job, 3)) == [7, 7, 7]
