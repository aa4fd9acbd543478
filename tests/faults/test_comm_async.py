"""Asynchronous tensor calls on the CPU, when peers are late or gone and callers give up."""

import asyncio
import gc
import os
import signal
import threading
import time
import weakref

import pytest
import torch

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
)
from stateless_pg.weights import recv_weights_into, send_weights
from tests.support import await_parent, caught, eventually, holdings, results, tell
from tests.support.groups import expect, fails
from tests.support.mixed import CPU_BACKENDS, communicator, connect

pytestmark = pytest.mark.parametrize("backend", CPU_BACKENDS)
on_two_ranks = pytest.mark.ranks(2)

LARGE = 1 << 22


def make(group, backend, **options):
    return communicator(group, backend, **options)


@on_two_ranks
def test_a_call_returns_before_its_peer_comes_and_ends_with_no_wait(group, backend):
    with make(group, backend) as comm:
        tensor = torch.ones(LARGE)
        if group.rank == 0:
            work = comm.all_reduce(tensor, async_op=True)
            assert not work.is_completed()
        group.barrier()
        if group.rank == 1:
            comm.all_reduce(tensor)
        group.barrier()  # rank 0 has been in no tensor call meanwhile
        assert group.rank or work.wait() is tensor
        assert (tensor == 2).all()


@pytest.mark.ranks(3)
def test_a_receive_that_waits_holds_up_no_other_lane(group, backend):
    with make(group, backend) as comm:
        late, early = torch.zeros(LARGE), torch.zeros(LARGE)
        if group.rank == 0:
            work = comm.recv(late, 1, async_op=True)
            comm.recv(early, 2)
            assert (early == 2).all()
        elif group.rank == 2:
            comm.send(early + 2, 0)
        assert comm.all_reduce(torch.ones(1)).item() == 3
        if group.rank == 1:
            comm.send(late + 1, 0)
        elif group.rank == 0:
            work.wait()
            assert (late == 1).all()


@on_two_ranks
def test_a_message_does_not_cross_with_a_collectives_own(group, backend):
    with make(group, backend) as comm:
        message, out = torch.full((2,), 7.0 * group.rank), torch.zeros(4)
        first = (comm.send if group.rank else comm.recv)(message, 1 - group.rank, async_op=True)
        comm.all_to_all(out, torch.full((4,), group.rank + 1.0), async_op=True).wait()
        first.wait()
        assert message.tolist() == [7, 7] and out.tolist() == [1, 1, 2, 2]


@on_two_ranks
def test_a_collectives_own_message_never_passes_for_the_callers(group, backend):
    comm, message = make(group, backend), torch.zeros(2)
    if group.rank == 0:
        work = comm.recv(message, 1, async_op=True)
    fails(MismatchError, comm.all_to_all, torch.zeros(4), torch.ones(4))
    if group.rank == 0:
        fails(MismatchError, work.wait)
    assert not message.any()
    comm.destroy()


@on_two_ranks
@pytest.mark.parametrize("how", ["timeout", "cancel", "no time", "timeout, then ask"])
def test_a_wait_that_is_given_up_loses_no_message(group, backend, how):
    async def cancelled(work):
        ticks = 0
        waiting = asyncio.ensure_future(work)
        while ticks < 5:  # the loop runs meanwhile
            await asyncio.sleep(0.002)
            ticks += 1
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting

    with make(group, backend) as comm:
        out = torch.zeros(3)
        if group.rank == 0:
            work = comm.recv(out, 1, async_op=True)
            if how == "timeout":
                assert "goes on" in str(fails(GroupTimeoutError, work.wait, 0.01))
            elif how == "cancel":
                asyncio.run(cancelled(work))
            elif how == "no time":
                fails(asyncio.TimeoutError, asyncio.run, asyncio.wait_for(work, 0))
            else:
                fails(GroupTimeoutError, work.wait, 0.01)
                assert not work.is_completed()
            assert "same rank" in str(fails(ValueError, comm.recv, torch.zeros(3), 1))
        group.barrier()
        if group.rank == 1:
            comm.send(out + 5, 0)
        else:
            work.wait()
            assert out.tolist() == [5] * 3


@on_two_ranks
def test_a_work_that_is_dropped_after_a_timeout_writes_no_more(group, backend):
    comm, out = make(group, backend), torch.zeros(3)
    if group.rank == 0:
        work = comm.recv(out, 1, async_op=True)
        fails(GroupTimeoutError, work.wait, 0.01)
        del work
        gc.collect()
    else:
        fails(AbortedError, group.recv_obj, 0)
    error = fails(AbortedError, comm.send, out + 5, 1 - group.rank)
    assert "keep the Work" in error.reason and not out.any()
    comm.destroy()


@on_two_ranks
@pytest.mark.parametrize("hearer", ["wait", "next call", "synchronize", "destroy"])
def test_an_error_reaches_the_caller_though_nobody_waits(group, backend, hearer):
    comm = make(group, backend)
    tensor = torch.ones(2 + group.rank)
    work = comm.all_reduce(tensor, async_op=True)
    eventually(work.is_completed)
    calls = {
        "wait": work.wait,
        "next call": lambda: comm.barrier(async_op=True),
        "synchronize": comm.synchronize,
        "destroy": comm.destroy,
    }
    assert "all_reduce(count=3" in str(fails(MismatchError, calls[hearer]))
    assert (tensor == 1).all()
    comm.destroy()  # it has been heard, and is not raised twice


@on_two_ranks
def test_sizes_that_a_pair_disagrees_on_are_a_mismatch(group, backend):
    comm = make(group, backend)
    taken = [1, 2] if group.rank == 0 else [1, 1]
    with pytest.raises(MismatchError):
        comm.all_to_all_single(torch.zeros(sum(taken)), torch.ones(2), taken, [1, 1])
        comm.barrier()  # rank 1's own part may have gone well
    comm.destroy()


def _pending(rank, port, backend, timeout=30):
    """Rank 1 does nothing. Rank 0 has three calls in flight, and waits when told to."""
    comm = connect(rank, 2, port, backend, timeout)
    if rank == 1:
        tell()
        return await_parent()
    works = [
        comm.recv(torch.ones(4), 1, async_op=True),
        comm.all_reduce(torch.ones(4), async_op=True),
        comm.barrier(async_op=True),
    ]
    tell()
    return [caught(work.wait) for work in reversed(works)]


def test_a_killed_peer_is_named_by_every_wait(crowd, port, backend):
    waiter, victim = ranks = crowd.ranks(_pending, 2, port, backend)
    [each.hear() for each in ranks]
    killed = victim.kill()
    for outcome in waiter.result():
        expect(outcome, PeerLostError, [1])
        assert outcome.ended - killed < 1


def test_a_call_has_the_communicators_timeout(crowd, port, backend):
    waiter, _ = ranks = crowd.ranks(_pending, 2, port, backend, 1)
    [each.hear() for each in ranks]
    for outcome in waiter.result():
        expect(outcome, GroupTimeoutError, [1])


def test_ctrl_c_in_a_wait_stops_the_calls(crowd, port, backend):
    waiter, _ = ranks = crowd.ranks(_pending, 2, port, backend)
    [each.hear() for each in ranks]
    time.sleep(0.2)
    waiter.signal(signal.SIGINT)
    first, *later = waiter.result()
    expect(first, KeyboardInterrupt)
    for outcome in later:
        expect(outcome, AbortedError, [0], "KeyboardInterrupt")


@pytest.mark.parametrize("end", ["destroy", "group.close", "drop", "exit"])
def test_a_send_that_nobody_waits_for_arrives_however_its_rank_ends(crowd, port, backend, end):
    def job(rank):
        comm = connect(rank, 2, port, backend)
        tensor = torch.full((LARGE,), float(rank))
        if rank == 0:
            time.sleep(0.2)
            comm.recv(tensor, 1)
            return bool((tensor == 1).all())
        comm.send(tensor, 0, async_op=True)
        if end == "destroy":
            comm.destroy()
        elif end == "group.close":
            comm.group.close()
        elif end == "drop":
            group, gone = comm.group, weakref.ref(comm)
            del comm
            eventually(lambda: gone() is None)
            group.close()
        return True

    assert results(crowd.ranks(job, 2, start_method="fork")) == [True, True]


@on_two_ranks
def test_destroy_gives_up_on_a_call_that_cannot_end_and_says_so(group, backend):
    comm = make(group, backend, timeout=0.5)
    if group.rank == 0:
        work = comm.recv(torch.ones(1), 1, async_op=True)
        expect(caught(comm.destroy), GroupTimeoutError, [1], "recv")
        fails(GroupTimeoutError, work.wait)
    else:
        fails(GroupTimeoutError, group.recv_obj, 0)
        comm.destroy()


@on_two_ranks
def test_destroy_does_not_wait_for_a_call_that_was_given_up(group, backend):
    comm = make(group, backend)
    if group.rank == 0:
        work = comm.recv(torch.ones(1), 1, async_op=True)
        fails(GroupTimeoutError, work.wait, 0.01)
        comm.destroy()
        fails(ClosedError, work.wait)
    group.barrier()
    comm.destroy()


@on_two_ranks
def test_a_forked_child_is_refused_and_its_parents_call_goes_on(group, backend):
    with make(group, backend) as comm:
        out = torch.full((3,), float(group.rank))
        if group.rank == 0:
            work = comm.recv(out, 1, async_op=True)
            if not (child := os.fork()):
                refused = [caught(call).error for call in (work.wait, comm.barrier)]
                os._exit(0 if all(type(error) is ClosedError for error in refused) else 1)
            assert os.waitpid(child, 0)[1] == 0
        group.barrier()
        comm.send(out, 0) if group.rank else work.wait()
        assert out.tolist() == [1] * 3


@on_two_ranks
def test_threads_may_each_have_a_lane_of_asynchronous_calls(group, backend):
    def stream(call, tensors):
        for work in [call(tensor, peer, async_op=True) for tensor in tensors]:
            work.wait()

    with make(group, backend) as comm:
        peer = 1 - group.rank
        sent, taken = torch.arange(200.0) + group.rank, torch.zeros(200)
        threads = [
            threading.Thread(target=stream, args=(call, tensor.split(1)))
            for call, tensor in ((comm.send, sent), (comm.recv, taken))
        ]
        [thread.start() for thread in threads]
        sums = [comm.all_reduce(torch.tensor(n), async_op=True).wait().item() for n in range(200)]
        [thread.join() for thread in threads]
        assert sums == list(range(0, 400, 2)) and torch.equal(taken, torch.arange(200.0) + peer)


@on_two_ranks
def test_nothing_is_kept_once_a_call_has_ended(group, backend):
    make(group, backend).destroy()
    group.barrier()
    before = holdings()
    with make(group, backend) as comm:
        tensor = torch.ones(3)
        gone = weakref.ref(tensor)
        work = comm.broadcast(tensor, 0, async_op=True)
        del tensor
        work.wait()
        eventually(lambda: gone() is None)
    eventually(lambda: all(holdings()[kind] <= before[kind] for kind in before))


@on_two_ranks
def test_a_call_costs_no_more_with_thousands_in_flight(group, backend):
    def cost():
        began = time.thread_time()
        comm.recv(tensor, 1, async_op=True)
        return time.thread_time() - began

    comm, tensor = make(group, backend), torch.zeros(1)
    if group.rank == 0:
        costs = [cost() for _ in range(5000)]
        assert min(costs[-100:]) < 3 * min(costs[:100])
    group.barrier()
    comm.abort("enough")
    comm.destroy()


@on_two_ranks
def test_weights_do_not_overwrite_what_an_earlier_send_has_yet_to_read(group, backend):
    with make(group, backend) as comm:
        sent = torch.full((LARGE,), float(group.rank))
        comm.send(sent, 1 - group.rank, async_op=True)
        if group.rank:
            late = threading.Timer(0.3, comm.recv, (torch.empty(LARGE), 0), {"async_op": True})
            late.start()
            recv_weights_into(comm, {"first": sent[-2:-1], "last": sent[-1:]})
            late.join()
            assert sent[-3:].tolist() == [1, 0, 0]
        else:
            receiving = comm.recv(sent, 1, async_op=True)  # held up by the send, which reads it
            send_weights(comm, {"first": torch.zeros(1), "last": torch.zeros(1)})
            receiving.wait()
            assert (sent == 1).all()
