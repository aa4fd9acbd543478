"""`recv_obj(None)`, which takes from any rank."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from stateless_pg import GroupTimeoutError, PeerLostError
from stateless_pg.testing import run_ranks
from tests.support import eventually
from tests.support.groups import status


def has_left(group, rank):
    return status(group.address)[0]["members"][rank]["left"]


@pytest.mark.ranks(3)
def test_the_oldest_message_comes_first_and_a_senders_order_holds_among_named_receives(group):
    large = bytes(range(256)) * 20_000
    for src, obj in [(2, "a"), (1, large), (0, "c"), (2, "d"), (1, "e"), (2, "f")]:
        if group.rank == src:
            group.send_obj(obj, 0)
        group.barrier()
    if group.rank == 0:
        got = [group.recv_obj(src) for src in (None, 2, None, None, None, None)]
        assert got == [(2, "a"), "d", (1, large), (0, "c"), (1, "e"), (2, "f")]


@pytest.mark.ranks(3)
def test_a_timeout_names_the_silent_ranks_and_loses_nothing(group):
    if group.rank == 0:
        with pytest.raises(GroupTimeoutError, match="any rank") as caught:
            group.recv_obj(None, timeout=0.05)
        assert caught.value.ranks == [1, 2]
    group.barrier()
    if group.rank == 2:
        eventually(lambda: status(group.address)[0]["members"][0]["waiting"])
        group.send_obj("late", 0)
    elif group.rank == 0:
        assert group.recv_obj(None) == (2, "late")
    group.barrier()


def _outlive_the_others(group):
    if group.rank == 1:
        group.send_obj("last words", 0)
        os.kill(os.getpid(), signal.SIGKILL)
    elif group.rank:
        group.send_obj(group.recv_obj(0), 0)
        return group.close()
    eventually(lambda: has_left(group, 1))
    assert group.recv_obj(None) == (1, "last words")
    with pytest.raises(PeerLostError) as caught:
        group.recv_obj(None)
    assert caught.value.ranks == [1]
    for rank in (2, 3):
        group.send_obj("echo", rank)
        assert group.recv_obj(None) == (rank, "echo")
        eventually(lambda rank=rank: has_left(group, rank))
    for _ in range(2):
        with pytest.raises(PeerLostError) as caught:
            group.recv_obj(None)
        assert caught.value.ranks == [1, 2, 3]


def test_a_death_is_told_once_after_its_messages_and_a_close_only_when_nobody_remains():
    run_ranks(_outlive_the_others, 4, may_die=[1])


@pytest.mark.ranks(3)
def test_threads_that_receive_by_name_and_from_any_rank_get_each_message_once(group):
    if group.rank:
        for number in range(100):
            group.send_obj(number, 0)
        return group.barrier()
    with ThreadPoolExecutor(1) as pool:
        named = pool.submit(lambda: [group.recv_obj(1) for _ in range(50)])
        others = [group.recv_obj(None) for _ in range(50)]
        named = named.result()
    others += [group.recv_obj(None) for _ in range(100)]
    first, second = ([n for src, n in others if src == rank] for rank in (1, 2))
    assert (first, named) == (sorted(first), sorted(named))
    assert sorted(first + named) == second == list(range(100))
    group.barrier()
