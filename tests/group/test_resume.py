"""Groups outlive a restart of their server, with nothing lost, doubled or reordered."""

import random
import signal
import time

import pytest
import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._group.client.keeper import Keeper
from stateless_pg._group.protocol import framing
from tests.support import DEADLINE, caught, eventually, holdings, results, tell
from tests.support.groups import await_call, await_waiters, join, status
from tests.support.restarts import Service, around, dying_at, is_resumed, pause

SIZES = [10, 30_000, 100_000, 2_500_000]


@pytest.fixture
def service(crowd):
    return Service(crowd)


def blob(*seeds):
    generator = random.Random(str(seeds))
    return generator.randbytes(generator.choice(SIZES))


def work_until_told(rank, address):
    group = join(address, rank, 3, token="secret")
    store, step, after, before = group.store, 0, (rank + 1) % 3, (rank - 1) % 3
    tell()
    while True:
        step += 1
        group.send_obj(blob(step, rank), after)
        group.send_obj(step, after)
        src = step % 3
        assert group.broadcast_obj(blob(step) if rank == src else None, src) == blob(step)
        assert group.all_gather_obj(blob(rank, step)) == [blob(r, step) for r in range(3)]
        assert group.scatter_obj([blob(r, src) for r in range(3)], src) == blob(rank, src)
        assert group.recv_obj(before) == blob(step, before)
        assert group.recv_obj(None, async_op=True).wait() == (before, step)
        store.add("count", 1)
        store.queue_push(f"for {after}", str(step))
        assert store.queue_pop(f"for {rank}") == str(step).encode()
        with group.subgroup(range(3)) as part:
            assert part.gather_obj(rank, 0) == (None if rank else [0, 1, 2])
        assert group.grow() is group
        if any(group.all_gather_obj(is_resumed())):
            return step, store.add("count", 0)


@pytest.mark.parametrize("restarts", [4, pytest.param(40, marks=pytest.mark.long)])
def test_calls_of_every_kind_go_on_through_restarts(crowd, service, restarts):
    service.start(token="secret")
    members, generator = crowd.ranks(work_until_told, 3, service.address), random.Random(restarts)
    for member in members:
        member.hear()
    for _ in range(restarts):
        time.sleep(generator.uniform(0.02, 0.4))
        service.restart(generator.choice([signal.SIGKILL, signal.SIGTERM]), token="secret")
    members[0].resume()
    [(steps, count)] = set(results(members))
    assert count == 3 * steps


def test_tensor_calls_go_on_meanwhile_and_object_calls_wait(crowd, service):
    def member(rank):
        group = join(service.address, rank, 2)
        comms = [PyNcclCommunicator(group, "cpu", backend=each) for each in ("shm", "gloo")]
        pause()
        sums = [comm.all_reduce(torch.ones(3)).tolist() for comm in comms for _ in range(50)]
        tell(sums == [[2, 2, 2]] * 100)
        return group.all_gather_obj(rank), [c.all_reduce(torch.ones(1)).item() for c in comms]

    service.start()
    members = crowd.ranks(member, 2)
    around(members, service.stop)
    assert [member.hear() for member in members] == [True, True]
    service.start()
    assert results(members) == [([0, 1], [2, 2])] * 2


@pytest.mark.parametrize("size", [10, 3_000_000])
def test_a_collective_that_returned_on_one_rank_completes_on_the_rest(crowd, service, size):
    def member(rank):
        with join(service.address, rank, 3) as group:
            return group.broadcast_obj(b"x" * size, 0) == b"x" * size

    service.start(dying_at(lambda data: data[4:9] == framing.frame(["ok", 1, 0])[4:9], 2))
    members = crowd.ranks(member, 3)
    service.await_end()
    service.start()
    assert results(members) == [True] * 3


@pytest.mark.parametrize("call", ["join", "subgroup", "shrink", "grow"])
def test_a_group_that_only_one_rank_had_heard_of_still_forms(crowd, service, call):
    def member(rank):
        group = join(service.address, rank, 3)
        derive = {"subgroup": lambda: group.subgroup([0, 1, 2]), "grow": lambda: group.grow(1)}
        new = (derive | {"join": lambda: group, "shrink": group.shrink})[call]()
        return new.all_gather_obj(new.rank)

    def newcomer():
        new = StatelessProcessGroup.join(service.address, "job", timeout=DEADLINE)
        return new.all_gather_obj(new.rank)

    service.start(dying_at(lambda data: b"local_rank" in data, 2 if call == "join" else 5))
    members = crowd.ranks(member, 3) + [crowd.start(newcomer) for _ in range(call == "grow")]
    service.await_end()
    service.start()
    assert results(members) == [list(range(len(members)))] * len(members)


@pytest.mark.long
def test_a_join_is_not_paired_with_the_repeat_of_the_one_before(crowd, service, monkeypatch):
    def member(rank):
        first, second = (join(service.address, rank, 2) for _ in range(2))
        return first.all_gather_obj("first"), second.all_gather_obj("second")

    reconnect = Keeper._reconnect
    monkeypatch.setattr(Keeper, "_reconnect", lambda self: (time.sleep(2), reconnect(self)))
    service.start(dying_at(lambda data: b"local_rank" in data, 2))
    members = crowd.ranks(member, 2)
    service.await_end()
    service.start()
    assert results(members) == [(["first"] * 2, ["second"] * 2)] * 2


@pytest.mark.long
def test_a_grow_that_timed_out_on_one_member_does_on_the_other(crowd, service):
    derive = StatelessProcessGroup._derive

    def after_the_other(*arguments):
        """The server answers in order of arrival, and rank 0 has no time left for a restart."""
        eventually(lambda: any(each["state"] == "forming" for each in status(service.address)))
        return derive(*arguments)

    def member(rank):
        group = join(service.address, rank, 2)
        group.barrier()
        if rank:
            StatelessProcessGroup._derive = after_the_other
        outcome = caught(group.grow, 1, timeout=[3, DEADLINE][rank])
        return "0 of 1 newcomers came" in str(outcome.error), group.all_gather_obj(rank)

    service.start(dying_at(lambda data: b"newcomers came" in data and b"error" in data, 2))
    members = crowd.ranks(member, 2)
    service.await_end()
    service.start()
    assert results(members, DEADLINE / 2) == [(True, [0, 1])] * 2


def test_all_agree_on_a_grow_whose_newcomer_has_yet_to_come_back(crowd, service):
    service.start(dying_at(lambda data: data == framing.frame(["ok", 1, True]), 2))
    enlist = StatelessProcessGroup.join
    newcomer = crowd.start(lambda: enlist(service.address, "job", timeout=DEADLINE).world_size)
    await_waiters(service.address, 1)
    members = crowd.ranks(lambda rank: join(service.address, rank, 2).grow().world_size, 2)
    service.await_end()
    newcomer.signal(signal.SIGSTOP)
    service.start()
    assert results(members) == [2, 2]


@pytest.mark.parametrize("how", ["closes", "is killed", "exits meanwhile"])
def test_what_a_rank_left_behind_outlives_it_and_the_server(crowd, service, how):
    def reader(rank):
        group = join(service.address, rank, 4)
        group.store.set("key", "first")
        group.barrier()
        if rank == 3:
            for size in SIZES:
                group.send_obj(b"x" * size, 2)
            group.store.set("key", "last")
            return pause()
        if rank == 2 and how == "is killed":
            memory = group._member.lifeline.memory
            eventually(lambda: memory.has_place((3, len(SIZES), 2)))
        if rank == 0:
            eventually(lambda: b"last" in group._member.lifeline.memory.store.values())
        pause()
        got = [len(group.recv_obj(3)) for _ in SIZES] if rank == 2 else SIZES
        return got, group.store.get("key")

    service.start()
    *others, leaver = crowd.ranks(reader, 4)
    leaver.hear()
    if how == "exits meanwhile":
        service.stop()
        leaver.resume()
        service.start()
    if how == "closes":
        leaver.resume()
    leaver.kill() if how == "is killed" else leaver.result()
    around(others, service.restart)
    assert results(others) == [(SIZES, b"last")] * 3


@pytest.mark.long
def test_the_store_keeps_its_keys_queues_and_waits(crowd, service):
    def member(rank):
        group = join(service.address, rank, 3)
        store = group.store
        if rank == 2:
            for number in range(1500):  # more deletions than the server lists
                store.set(f"brief{number}", "x")
                store.delete_key(f"brief{number}")
            store.multi_set([b"\xff", "big", "gone"], [b"", b"a" * 9_000_000, b"x"])
            store.append("big", b"b" * 9_000_000)
            store.delete_key("gone")
            store.queue_push("jobs", "one")
            store.queue_push("jobs", "two")
            pause()
            store.set("late", "here")
        late = store.get("late")
        group.barrier()
        whole = store.get("big") == b"a" * 9_000_000 + b"b" * 9_000_000
        return late, whole, store.num_keys(), store.get(b"\xff"), store.queue_len("jobs")

    service.start()
    members = crowd.ranks(member, 3)
    await_call(service.address, "store.get('late')")
    around(members[2:], service.restart)
    assert results(members) == [(b"here", True, 3, b"", 2)] * 3


def test_messages_from_any_rank_keep_their_order(crowd, service):
    def member(rank):
        group = join(service.address, rank, 3)
        for turn in (2, 1, 1, 2, 1):
            if rank == turn:
                group.send_obj(None, 0)
            group.barrier()
        pause()
        return rank or [group.recv_obj(None)[0] for _ in range(5)]

    service.start()
    members = crowd.ranks(member, 3)
    around(members, service.restart)
    assert results(members)[0] == [2, 1, 1, 2, 1]


def test_nothing_is_left_in_a_member_or_on_the_server(crowd, service):
    def member():
        before = holdings()
        group, dropped = join(service.address, 0, 1), join(service.address, 0, 1)
        for _ in range(3):
            group.send_obj(b"x" * 100_000, 0)
            group.recv_obj(0)
        eventually(lambda: not group._member.lifeline.memory.report()[0])
        pause()
        del dropped
        tell()
        group.barrier()
        group.close()
        eventually(lambda: holdings() == before)
        return status(service.address)

    service.start()
    child = crowd.start(member)
    around([child], service.stop)
    child.hear()
    service.start()
    assert child.result() == []
