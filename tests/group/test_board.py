"""A busy group on one host makes its small collectives through shared memory."""

import codecs
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from stateless_pg import PyNcclCommunicator, RendezvousServer
from stateless_pg._core.deadline import SLICE
from stateless_pg._group.client import board
from stateless_pg._group.client.keeper import Keeper
from stateless_pg.errors import AbortedError, GroupTimeoutError, MismatchError, PeerLostError
from stateless_pg.testing import run_ranks
from tests.support import await_parent, caught, holdings, results, tell
from tests.support.groups import await_call, create, expect, fails, in_threads, join, serve, status
from tests.support.namespaces import Network
from tests.support.restarts import Service, around, pause

long = pytest.mark.long
pytestmark = pytest.mark.chooses_its_path


def warm(group):
    for _ in range(board.FIRST_CALL):
        group.barrier()
    return group


def value(*seeds):
    generator = random.Random(str(seeds))
    edge = board.MOST_BYTES + generator.randrange(-64, 4200)
    size = generator.choice([0, 1, 200, 200, 4095, 4096, 20_000, edge, 100_000])
    return generator.choice([bytes, bytearray, list])(generator.randbytes(size))


@pytest.mark.parametrize("size", [2, pytest.param(5, marks=long)])
def test_every_collective_is_right_whichever_way_each_round_goes(size):
    def member(group):
        rank, generator = group.rank, random.Random(group.rank)
        for step in range(60):
            root, ranks = step % size, range(size)
            time.sleep(0.06 * (generator.random() < 0.02))
            assert group.broadcast_obj(value(step, rank), root) == value(step, root)
            assert group.all_gather_obj(value(rank, step)) == [value(r, step) for r in ranks]
            gathered = group.gather_obj(step + rank, root, async_op=True)
            assert group.scatter_obj([(step, r, rank) for r in ranks], root) == (step, rank, root)
            assert group.scatter_obj([value(r, root) for r in ranks], root) == value(rank, root)
            assert gathered.wait() == ([step + r for r in ranks] if rank == root else None)
        return group._member.collectives, group._member.lifeline.rounds

    [(calls, by_server)] = set(run_ranks(member, size))
    assert calls == 300 and board.FIRST_CALL + 5 < by_server < 250


def test_a_group_that_is_little_used_has_none_and_closing_frees_it():
    def member(group):
        with group.subgroup([0, 1]) as pair:
            before = holdings()
            for _ in range(board.FIRST_CALL - 1):
                pair.barrier()
            little = holdings() == before
            pair.barrier()
            before["shared mappings"] += 1
            busy = holdings() == before
            if not (child := os.fork()):
                os._exit(holdings()["shared mappings"])
        return little, busy, os.waitpid(child, 0)[1], holdings()["shared mappings"]

    assert run_ranks(member, 2) == [(True, True, 0, 0)] * 2


@pytest.mark.parametrize("calls", [board.FIRST_CALL - 1, board.FIRST_CALL], ids=["setup", "in use"])
def test_an_error_that_is_kept_does_not_keep_it(calls):
    def member(group):
        with group.subgroup([0, 1]) as pair:
            for _ in range(calls):
                pair.barrier()
            kept = caught(pair.broadcast_obj, None, pair.rank).error
        files = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        return type(kept), holdings()["shared mappings"], sum("memfd:" in name for name in files)

    assert run_ranks(member, 2) == [(MismatchError, 0, 0)] * 2


@pytest.mark.parametrize("why", ["switched off", "another user", "another host"])
def test_if_one_rank_cannot_use_it_all_use_the_server(crowd, why):
    def member(rank):
        if rank == 1 and why == "switched off":
            os.environ["STATELESS_PG_OBJECTS_BY_SERVER"] = "1"
        if rank == 1 and why == "another user":
            codecs.lookup("idna")  # as that user may be unable to read Python's own modules
            os.setuid(65534)
        group = warm(join(address, rank, 3))
        return group.all_gather_obj(rank), holdings()["shared mappings"]

    with Network(2) as (near, far):
        address = crowd.start(near.run, serve, near.ip).hear()
        hosts = [near, far if why == "another host" else near, near]
        members = [crowd.start(host.run, member, rank) for rank, host in enumerate(hosts)]
        assert results(members) == [([0, 1, 2], 0)] * 3


def test_a_misspelt_switch_is_refused_before_joining(monkeypatch):
    monkeypatch.setenv("STATELESS_PG_OBJECTS_BY_SERVER", "ture")
    with RendezvousServer() as server:
        assert "OBJECTS_BY_SERVER" in str(fails(ValueError, join, server.address, 0, 2))


@pytest.mark.parametrize(
    "fault", ["killed", pytest.param("frozen", marks=long), "interrupted", "server killed"]
)
def test_a_fault_in_a_run_of_calls_is_named_in_time(crowd, fault):
    def member(rank):
        group = warm(join(address, rank, 3))
        tell()

        def run():
            while True:
                assert group.all_gather_obj(rank, timeout=2) == [0, 1, 2]

        return caught(run)

    server = crowd.start(serve)
    address = server.hear()
    members = crowd.ranks(member, 3)
    for each in members:
        each.hear()
    victim = server if fault == "server killed" else members[2]
    number, kind, seconds = {
        "frozen": (signal.SIGSTOP, GroupTimeoutError, 3),
        "interrupted": (signal.SIGINT, AbortedError, 1),
    }.get(fault, (signal.SIGKILL, PeerLostError, 1))
    when = victim.signal(number)
    for outcome in results(members[:2]):
        # Between two calls, Ctrl-C is the program's own, which then leaves.
        left = fault == "interrupted" and type(outcome.error) is PeerLostError
        expect(outcome, PeerLostError if left else kind, [] if victim is server else [2])
        assert outcome.ended - when < seconds


def test_status_shows_who_is_missing(crowd):
    def member(rank):
        group = warm(join(address, rank, 2))
        if rank:
            await_parent()
        group.broadcast_obj(None, 1)
        return group.all_gather_obj(rank)

    address = crowd.start(serve).hear()
    members = crowd.ranks(member, 2)
    await_call(address, "broadcast_obj(src=1)")
    assert status(address)[0]["missing"] == [1]
    members[1].resume()
    assert results(members) == [[0, 1]] * 2


def test_calls_that_differ_or_follow_a_refusal_are_a_mismatch():
    def member(rank):
        with warm(join(server.address, rank, 2)) as first, warm(first.subgroup([0, 1])) as second:
            if rank:
                fails(TypeError, second.all_gather_obj, object())
            return caught(first.broadcast_obj, 1, rank), caught(second.barrier)

    with RendezvousServer() as server:
        for roots, refusal in in_threads(member, 2):
            expect(roots, MismatchError, [0, 1], "src=0", "src=1")
            expect(refusal, MismatchError, [0, 1], "after 1 refused call")


@pytest.mark.parametrize("busy", [pytest.param(False, marks=long), True])
def test_a_tensor_call_against_an_object_call_is_a_mismatch(crowd, port, busy):
    def member(rank):
        group = create(port, rank, 3)
        comm = PyNcclCommunicator(warm(group) if busy else group, "cpu")
        return caught(comm.all_reduce, torch.ones(1)) if rank == 1 else caught(group.barrier)

    for outcome in results(crowd.ranks(member, 3)):
        expect(outcome, MismatchError, [0, 1], "rank 1 called all_reduce", "rank 0 called barrier")


@pytest.mark.parametrize("helped", [0, pytest.param(1, marks=long)])
def test_they_are_no_mismatch_while_another_thread_can_make_the_other_call(crowd, port, helped):
    def member(rank):
        group = create(port, rank, 2)
        comm = PyNcclCommunicator(group, "cpu")
        calls = [group.barrier, lambda: comm.all_reduce(torch.ones(1)).item()]
        first, second = calls[rank], calls[1 - rank]
        if rank != helped:
            return {first(), second()}
        with ThreadPoolExecutor(1) as pool:
            later = pool.submit(lambda: time.sleep(0.6) or second())
            return {first(), later.result()}

    assert results(crowd.ranks(member, 2)) == [{None, 2}] * 2


def test_a_rank_that_resumes_forgets_its_last_large_object(crowd):
    def member(rank):
        group = warm(join(service.address, rank, 2))
        group.all_gather_obj(bytes(1 << 20))
        kept = len(group._member.lifeline.memory.report()[0])
        while any(group.all_gather_obj(bool(group._member.lifeline.memory.report()[0]))):
            time.sleep(0.005)
        return kept

    service = Service(crowd).start()
    assert results(crowd.ranks(member, 2)) == [2, 2]


@long
def test_a_write_to_the_store_that_is_lost_after_a_barrier_is_not_read_as_its_old_value(crowd):
    def member(rank):
        Keeper._do_chores = lambda _: None  # so the witnesses have yet to copy the write
        group = join(service.address, rank, 3)
        if rank == 0:
            group.store.set("checkpoint", "old")
        warm(group)
        while True:  # until no rank is so late that the barrier would go to the server anyway
            if rank == 2:
                group.store.set("checkpoint", "new")
            began = time.monotonic()
            group.barrier()
            if all(group.all_gather_obj(time.monotonic() - began < SLICE / 2)):
                break
        pause()
        return caught(group.store.get, "checkpoint")

    service = Service(crowd, 2).start()
    members = crowd.ranks(member, 3)
    members[2].hear()
    around(members[:2], lambda: (service.stop(), members[2].kill(), service.start()))
    for outcome in results(members[:2]):
        expect(outcome, PeerLostError, [2], "the store's last changes were lost")


@pytest.mark.parametrize("resume_within", [0, 60])
def test_the_store_sends_no_more_collectives_to_the_server_than_a_restart_needs(resume_within):
    def rounds_after(group, call, *arguments):
        before = group._member.lifeline.rounds
        for _ in range(20):
            call(*arguments)
            group.barrier()
            group.barrier()
        return group._member.lifeline.rounds - before

    def member(rank):
        with warm(join(server.address, rank, 2)) as group:
            store = group.store
            return rounds_after(group, store.add, "key", 1), rounds_after(group, store.get, "key")

    with RendezvousServer(resume_within=resume_within) as server:
        for writes, reads in in_threads(member, 2):
            assert reads < 10 and writes // 10 in ([2] if resume_within else [0])
