"""A process that was stopped, and runs again after a deadline, blames nobody for that."""

import os
import signal
import time

import pytest

from stateless_pg import GroupTimeoutError, PeerLostError
from stateless_pg._core.deadline import GRACE
from stateless_pg._group.client import join as joining
from stateless_pg._group.client.object_store import ObjectStore
from tests.support import await_parent, caught, results, tell
from tests.support.groups import await_sleep, create, expect, freeze, idle, join, serve


def test_a_server_reads_every_arrival_before_it_says_who_was_late(crowd):
    def job(rank):
        group = join(address, rank, 4)
        idle(group)
        return await_parent() if rank == 3 else caught(group.barrier, 0.1 if rank == 0 else 30)

    server = crowd.start(serve)
    address = server.hear()
    ranks = crowd.ranks(job, 4)
    [rank.hear() for rank in ranks]
    freeze(server)
    for rank in ranks[:3]:
        rank.resume()
        await_sleep(rank)
    time.sleep(0.1)
    server.signal(signal.SIGCONT)
    for outcome in results(ranks[1:3]):
        assert type(outcome.error) is GroupTimeoutError
        assert not {1, 2} & set(outcome.error.ranks)


@pytest.mark.parametrize("place", [(ObjectStore, "_read_chunks"), (joining, "greet")])
def test_a_member_that_overslept_does_not_blame_the_server(crowd, place):
    def stop_first(*arguments):
        setattr(*place, original)
        tell()
        os.kill(os.getpid(), signal.SIGSTOP)
        return original(*arguments)

    def job():
        setattr(*place, stop_first)
        group = join(address, 0, 1, timeout=0.3)
        group.send_obj(bytes(100_000), 0, timeout=30)
        return group.recv_obj(0) == bytes(100_000)

    original, address = getattr(*place), crowd.start(serve).hear()
    member = crowd.start(job)
    member.hear()
    time.sleep(0.4 + GRACE)
    freeze(member)
    member.signal(signal.SIGCONT)
    assert member.result()


@pytest.mark.parametrize("call", ["join", "subgroup", "shrink"])
@pytest.mark.parametrize("step", ["greet", "open_data"])
def test_a_joiner_that_overslept_its_servers_end_is_told_of_that(crowd, call, step):
    def sleep_first(*arguments):
        setattr(joining, step, original)
        tell()
        await_parent()
        time.sleep(0.3)
        return original(*arguments)

    def job():
        group = join(address, 0, 1)
        setattr(joining, step, sleep_first)
        calls = {
            "join": lambda: join(address, 0, 1, "other", timeout=0.3),
            "subgroup": lambda: group.subgroup([0], timeout=0.3),
            "shrink": lambda: group.shrink(timeout=0.3),
        }
        return caught(calls[call])

    original, server = getattr(joining, step), crowd.start(serve)
    address = server.hear()
    member = crowd.start(job)
    member.hear()
    server.resume()
    server.result()
    member.resume()
    outcome = member.result()
    # A server that is joined by its address may yet be replaced, so there it is a timeout.
    if call == "join":
        found = "closes them" if step == "greet" else "nothing listens"
        expect(outcome, GroupTimeoutError, [], found)
    else:
        expect(outcome, PeerLostError, [], "close")
    assert "firewall" not in str(outcome.error)


def test_a_joiner_that_was_stopped_until_the_others_gave_up_names_itself(crowd, port):
    late = crowd.start(lambda: tell() or caught(create, port, 1, 2, timeout=1.5))
    late.hear()
    await_sleep(late)
    freeze(late)
    expect(caught(create, port, 0, 2, timeout=1.5), GroupTimeoutError, [1])
    late.signal(signal.SIGCONT)
    expect(late.result(), GroupTimeoutError, [1], "rank 1 was itself stopped")
