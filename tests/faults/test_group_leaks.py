"""Use leaves nothing behind: no keys, memory, descriptors or threads."""

import gc
import zlib

import numpy as np
import pytest

from stateless_pg import GroupTimeoutError, MismatchError, PeerLostError, RendezvousServer
from tests.support import Crowd, await_parent, eventually, holdings, resident_bytes, results, tell
from tests.support.groups import await_waiters, create, fails, idle, join, status, store_of
from tests.support.raw import RawClient


def test_20000_broadcasts_keep_memory_flat_and_leave_no_keys(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        for number in range(20_000):
            if number == 1000:
                before = resident_bytes()
            value = number.to_bytes(4, "big") * 1024
            assert group.broadcast_obj(value if rank == number % 2 else None, number % 2) == value
        growth = resident_bytes() - before
        eventually(lambda: rank or store_of(port).num_keys() == 0)
        group.barrier()
        return growth

    assert max(results(crowd.ranks(job, 2), 100)) < 1 << 20  # the values come to 78 MB


def test_every_operation_deletes_its_keys_once_they_are_read(crowd, port):
    def job(rank):
        group = create(port, rank, 3)
        for value in ("small", bytes(3 << 20)):
            group.all_gather_obj(value)
            group.broadcast_obj(value, 1)
            group.gather_obj(value, 2)
            group.scatter_obj([value] * 3, 0)
            group.send_obj(value, (rank + 1) % 3)
            group.recv_obj((rank - 1) % 3)
        with group.subgroup([rank]) as alone:
            alone.broadcast_obj("to nobody", 0)
            group.barrier()
            eventually(lambda: rank or store_of(port).num_keys() == 0)
            group.barrier()

    results(crowd.ranks(job, 3))


@pytest.mark.long
def test_an_object_of_one_gibibyte_arrives_whole(crowd, port):
    def job(rank):
        sent = np.arange(1 << 27, dtype=np.int64) if rank else None
        received = create(port, rank, 2, timeout=100).broadcast_obj(sent, 1)
        return received.nbytes, zlib.crc32(received)

    received, sent = results(crowd.ranks(job, 2), 100)
    assert received == sent and sent[0] == 1 << 30


def test_a_server_keeps_nothing_of_a_group_that_crashed():
    def job(rank):
        group = join(server.address, rank, 3)
        group.store.set(f"mine{rank}", "value")
        group.send_obj(bytes(3 << 20), 2)
        tell()
        return await_parent() if rank == 2 else group.all_gather_obj(bytes(3 << 20))

    with RendezvousServer() as server:
        store = store_of(server)
        gc.collect()
        before = holdings()["descriptors"]
        with Crowd() as own:
            [rank.hear() for rank in own.ranks(job, 3)]
            await_waiters(server.address, 2)
            assert store.num_keys() > 10
        eventually(lambda: store.num_keys() == 0 and status(server.address) == [])
        eventually(lambda: holdings()["descriptors"] <= before)


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_groups_that_end_well_or_badly_leave_no_descriptor_or_thread(crowd, port, ending):
    def one_life(rank):
        group = create(port, rank, 2)
        group.store.set("key", "value")
        part, twin = group.split(rank), group.subgroup([0, 1])
        twin.all_gather_obj(bytes(100_000))
        fails(MismatchError, group.broadcast_obj, 1, rank)
        shrunk = group.shrink()
        shrunk.barrier()
        if ending == "close":
            for each in (group, part, twin, shrunk):
                each.close()
            return group, part, twin, shrunk

    def job(rank):
        create(0, 0, 1).close()  # libuv keeps a pipe for the life of the process
        before = holdings()
        kept = [one_life(rank) for _ in range(5)]
        gc.collect()
        eventually(lambda: all(holdings()[kind] <= count for kind, count in before.items()))
        return len(kept)

    results(crowd.ranks(job, 2))


def test_a_join_that_fails_leaves_no_descriptor_or_thread(crowd, port):
    def job():
        create(0, 0, 1).close()
        before = holdings()
        errors = [fails(GroupTimeoutError, create, port, rank, 2, timeout=0.05) for rank in (0, 1)]
        eventually(lambda: all(holdings()[kind] <= count for kind, count in before.items()))
        return [error.ranks for error in errors]

    assert crowd.start(job).result() == [[1], [0]]


def test_messages_for_a_rank_that_left_are_deleted(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        if rank:
            return idle(group)
        group.send_obj("never taken", 1)
        tell(store_of(port).num_keys())
        fails(PeerLostError, group.recv_obj, 1)
        fails(PeerLostError, group.send_obj, "too late", 1)
        eventually(lambda: store_of(port).num_keys() == 0)

    host, member = crowd.ranks(job, 2)
    assert host.hear() == 1
    member.kill()
    host.result()


def test_a_write_that_lands_after_its_group_has_ended_is_not_kept():
    with RendezvousServer() as server, RawClient(server.address) as line:
        line.hello()
        with RawClient(server.address) as data:
            data.hello_as_data_of(line)
            line.send("join", "job", 1, 0)
            line.receive()
            write = ["put", [[0, 1, 0, 0, -1, 4]]]
            assert data.ask(write, b"soon") == (["ok"], b"")
            assert store_of(server).num_keys() == 1
            line.send("bye", "exited")
            assert line.rest() == [] and data.ask(write, b"late") is None
        eventually(lambda: store_of(server).num_keys() == 0)
