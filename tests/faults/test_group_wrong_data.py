"""Ranks that disagree get an error, and nobody ever reads a value meant for another call."""

import socket
import time

import pytest

from stateless_pg import MismatchError, RendezvousError
from stateless_pg._group.server.server import Server
from stateless_pg._store.torch_store import StoreHost
from tests.support import caught, eventually, results
from tests.support.groups import await_waiters, create, expect, fails


@pytest.mark.ranks(3)
def test_messages_from_several_senders_stay_apart_and_in_order(group):
    if group.rank:
        for number in range(100):
            group.send_obj((group.rank, number), 0)
    else:
        for src in (2, 1):
            assert [group.recv_obj(src) for _ in range(100)] == [(src, n) for n in range(100)]


CALLS = {
    "barrier": lambda g: g.barrier(),
    "broadcast_obj(src=0)": lambda g: g.broadcast_obj(1, 0),
    "broadcast_obj(src=1)": lambda g: g.broadcast_obj(1, 1),
    "all_gather_obj": lambda g: g.all_gather_obj(1),
    "gather_obj(dst=0)": lambda g: g.gather_obj(1, 0),
    "gather_obj(dst=1)": lambda g: g.gather_obj(1, 1),
    "scatter_obj(src=0)": lambda g: g.scatter_obj([1, 2], 0),
    "scatter_obj(src=1)": lambda g: g.scatter_obj([1, 2], 1),
    "split": lambda g: g.split(0),
}


@pytest.mark.ranks(2)
def test_any_two_different_collectives_are_a_mismatch_that_shows_both(group):
    for pair in [(a, b) for a in CALLS for b in CALLS if a != b]:
        with group.subgroup([0, 1]) as fresh:
            outcome = caught(CALLS[pair[group.rank]], fresh)
            shown = [f"rank {rank} called {call}" for rank, call in enumerate(pair)]
            expect(outcome, MismatchError, [0, 1], *shown)
            assert outcome.seconds < 1
            fails(MismatchError, fresh.send_obj, "later", 0)
    assert group.all_gather_obj(group.rank) == [0, 1]


def test_a_rank_claimed_twice_names_both_processes(crowd, port):
    claims = [crowd.start(caught, create, port, rank, 3) for rank in (0, 1)]
    await_waiters(port, 2)
    claims.append(crowd.start(caught, create, port, 1, 3))
    names = [f"pid {claim.pid} on {socket.gethostname()}" for claim in claims[1:]]
    for outcome in results(claims):
        expect(outcome, RendezvousError, [1], *names)


def test_differing_world_sizes_are_both_shown(crowd, port):
    for outcome in results(crowd.ranks(lambda rank: caught(create, port, rank, 2 + rank), 2)):
        expect(outcome, RendezvousError, None, "said 2", "said 3")


@pytest.mark.parametrize("ending", ["close", "drop", "keep"])
def test_a_group_made_again_on_one_port_never_reads_an_old_value(crowd, port, capfd, ending):
    def job(rank):
        kept = []
        for generation in range(15):
            group = create(port, rank, 3)
            assert group.all_gather_obj((generation, rank)) == [(generation, r) for r in range(3)]
            value = bytes([generation]) * (1 << 20)
            assert group.broadcast_obj(None if rank else value, 0) == value
            if ending == "close":
                group.close()
            elif ending == "keep":
                kept.append(group)
            del group

    results(crowd.ranks(job, 3))
    assert capfd.readouterr().err == ""


def test_a_message_that_nobody_took_does_not_reach_the_next_group(crowd, port):
    def job(rank):
        with create(port, rank, 2) as group:
            group.send_obj("old", 1 - rank)
            group.barrier()
        with create(port, rank, 2) as group:
            group.send_obj("new", 1 - rank)
            received = group.recv_obj(1 - rank)
            group.barrier()
        return received

    assert results(crowd.ranks(job, 2)) == ["new", "new"]


def test_a_port_is_free_if_its_server_stops_just_as_it_is_wanted(port, monkeypatch):
    def hold_too_late(server, hold=Server.acquire):
        while kept:
            kept.pop()
            eventually(lambda: not server._listening)
        return hold(server)

    def close_slowly(store, close=StoreHost.close):
        time.sleep(0.2)
        close(store)

    kept = [create(port, 0, 1)]
    monkeypatch.setattr(Server, "acquire", hold_too_late)
    monkeypatch.setattr(StoreHost, "close", close_slowly)
    with create(port, 0, 1) as group:
        assert group.all_gather_obj("new") == ["new"]
