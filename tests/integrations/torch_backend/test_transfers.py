"""Sends and receives: tags, any source, crossing, and their failures."""

import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
)
from stateless_pg.integrations.torch_distributed._matching import Matcher
from tests.integrations.torch_backend.support import on_each_backend, start, start_at
from tests.support import await_parent, caught, eventually, tell
from tests.support.groups import expect, status

#: More than any buffer on the way holds.
LARGE = 1 << 22


def received(src=None, tag=0, count=1):
    tensor = torch.zeros(count, dtype=torch.int64)
    return dist.recv(tensor, src, tag=tag), tensor.unique().item()


@on_each_backend
@pytest.mark.ranks(2)
def test_a_receive_takes_the_oldest_message_with_its_tag(group, backend):
    rank, _ = start(group, backend)
    if rank == 0:
        messages = [(5, 10, LARGE), (7, 20, 1), (5, 30, 1), (0, 40, 1)]
        works = [dist.isend(torch.full((n,), value), 1, tag=tag) for tag, value, n in messages]
        assert all(work.wait() for work in works)
    else:
        got = [received(0), received(0, 5, LARGE), received(None, 5), received(0, 7)]
        assert got == [(0, 40), (0, 10), (0, 30), (0, 20)]
    dist.barrier()


@on_each_backend
@pytest.mark.ranks(3)
def test_a_ring_of_large_sends_and_a_collective_between_do_not_deadlock(group, backend):
    rank, size = start(group, backend)
    sent, got = torch.full((LARGE,), rank), torch.zeros(LARGE, 2, dtype=torch.int64)
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, sent, (rank + 1) % size),
            dist.P2POp(dist.irecv, got[:, 0], (rank - 1) % size),
            dist.P2POp(dist.irecv, got[0, 1:], rank),
            dist.P2POp(dist.isend, torch.tensor([9]), rank),
        ]
    )
    dist.all_to_all_single(swapped := torch.zeros(3), torch.full((3,), float(rank)))
    assert works[1].get_future().wait()[0].unique().item() == (rank - 1) % size
    assert all(work.wait() for work in works)
    assert (got[:, 1].sum(), swapped.tolist()) == (9, [0, 1, 2])
    dist.barrier()


@on_each_backend
@pytest.mark.ranks(3)
def test_a_receive_from_any_rank_says_which_and_outlasts_those_that_finish(group, backend):
    rank, _ = start(group, backend)
    turns = group.subgroup([0, 2]) if rank != 1 else None
    if rank == 0:
        assert [received(), received()] == [(1, 10), (1, 11)]
        eventually(lambda: any(g["members"][1]["left"] for g in status(group.address)))
        turns.send_obj(None, 1)
        assert [received(), received()] == [(2, 20), (2, 21)]
        expect(caught(received), PeerLostError, [1, 2])
    else:
        if turns:
            turns.recv_obj(0)
        for index in (0, 1):
            dist.send(torch.tensor([10 * rank + index]), 0)
        dist.destroy_process_group()
        group.close()


@pytest.mark.ranks(2)
def test_the_last_rank_can_still_receive_from_itself(group):
    rank, _ = start(group)
    if rank == 0:
        work = dist.irecv(tensor := torch.zeros(1), 0)
        group.barrier()
        eventually(lambda: any(g["members"][1]["left"] for g in status(group.address)))
        expect(caught(work.wait, timedelta(seconds=0.3)), GroupTimeoutError)
        assert dist.isend(torch.ones(1), 0).wait() and work.wait() and tensor.item() == 1
    else:
        group.barrier()
        dist.destroy_process_group()


def _send_and_exit(rank, port):
    start_at(port, rank, 2, "shm")
    if rank:
        await_parent()
        return received(0)
    dist.isend(torch.tensor([7]), 1)
    tell()
    dist.destroy_process_group()


def test_destroying_waits_for_a_send_that_nobody_waited_for(crowd, port):
    sender, receiver = crowd.ranks(_send_and_exit, 2, port)
    sender.hear()
    receiver.resume()
    assert (receiver.result(), sender.result()) == ((0, 7), None)


@pytest.mark.ranks(2)
def test_a_group_that_has_received_all_waits_for_nothing(group):
    rank, _ = start(group)
    assert received()[1] == 3 if rank else dist.send(torch.tensor([3]), 1) is None
    dist.barrier()
    assert [m for each in status(group.address) for m in each["members"] if m["waiting"]] == []
    dist.barrier()


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.ranks(2)
def test_another_size_is_a_mismatch_on_both_ranks_and_writes_nothing(group, early):
    rank, _ = start(group)
    tensor = torch.zeros(3)
    if rank == 0:
        sends = [dist.isend(torch.ones(2), 1, tag=1)]
        if early:
            sends.append(dist.isend(torch.tensor([1]), 1))
        outcome = caught(dist.recv, tensor, 1)
    else:
        assert not early or received(0) == (0, 1)
        outcome = caught(dist.recv, tensor, 0, tag=1)
    expect(outcome, MismatchError, [0, 1], "sent 2 elements of float32", "is for 3")
    assert not tensor.any()


@pytest.mark.parametrize("src", [2, None])
@pytest.mark.ranks(3, may_die=[2])
def test_a_death_ends_the_receives_that_need_that_rank(group, src):
    rank, _ = start(group)
    work = dist.irecv(torch.zeros(1), src) if rank == 0 else None
    group.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if work:
        expect(caught(work.wait), PeerLostError, [2])
    expect(caught(received, 1 - rank), PeerLostError, [2])


@pytest.mark.parametrize(
    ("event", "error"),
    [("close", PeerLostError), ("abort", AbortedError), ("idle", GroupTimeoutError)],
)
@pytest.mark.ranks(3)
def test_a_rank_that_never_sends_is_named(group, event, error):
    others = group.subgroup(range(3))
    rank, _ = start(group, seconds=1.5 if event == "idle" else 30)
    work = dist.irecv(torch.zeros(1), 2) if rank == 0 else None
    others.barrier()
    if rank == 2 and event != "idle":
        getattr(group, event)()
    if work:
        expect(caught(work.wait), error, [2], "recv(src=2, tag=0)")
    others.barrier()


@pytest.mark.parametrize("by_future", [False, True])
@pytest.mark.ranks(2)
def test_a_receives_timeout_counts_from_the_first_wait_for_it(group, by_future):
    others = group.subgroup([0, 1])
    rank, _ = start(group, seconds=1.5)
    if rank == 0:
        stop, _standing, late = (dist.irecv(torch.zeros(1), 1, tag=tag) for tag in (1, 2, 3))
        assert not stop.is_completed()
        expect(caught(stop.wait, timedelta(seconds=2.2)), GroupTimeoutError, [], "goes on")
    others.barrier()
    if rank == 0:
        assert stop.result()[0].item() == 1
        with pytest.raises(Exception, match=r"after 1.5 s in recv\(src=1, tag=3\)"):
            (late.get_future() if by_future else late).wait()
    else:
        dist.send(torch.ones(1), 0, tag=1)
    others.barrier()


@pytest.mark.ranks(2)
def test_a_wait_may_time_out_and_destroying_ends_a_pending_receive(group):
    rank, _ = start(group)
    if rank == 0:
        first, second = (dist.irecv(tensor, 1) for tensor in torch.zeros(2, 1))
        expect(caught(first.wait, timedelta(seconds=0.01)), GroupTimeoutError)
        group.barrier()
        assert first.result()[0].item() == 4
        dist.destroy_process_group()
        expect(caught(second.wait), ClosedError)
    else:
        group.barrier()
        dist.send(torch.tensor([4.0]), 0)
    group.barrier()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 1), st.sampled_from([0, 1, None]))))
def test_matching_agrees_with_one_list_searched_from_its_start(events):
    matcher, waiting = Matcher(), []
    for number, (receives, tag, src) in enumerate(events, start=1):
        src = src if receives else src or 0
        fits = [
            each
            for each in waiting
            if each[1:3] == (not receives, tag) and (src == each[3] or None in (src, each[3]))
        ]
        if fits:
            waiting.remove(fits[0])
        else:
            waiting.append((number, receives, tag, src))
        if receives:
            assert matcher.post(number, tag, src) == ((fits[0][3], fits[0][0]) if fits else None)
        else:
            assert matcher.claim(tag, src) == (fits[0][0] if fits else None)
            if not fits:
                matcher.keep(number, tag, src)
