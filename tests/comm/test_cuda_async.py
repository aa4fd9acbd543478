"""What an asynchronous call does to CUDA's streams, with a note-taking stand-in for the GPU."""

import asyncio

import pytest
import torch

from stateless_pg import AbortedError, GroupTimeoutError
from tests.comm.test_cuda_order import notes
from tests.support import eventually
from tests.support.cuda_stand_in import connect
from tests.support.groups import fails


def on_streams(log):
    return [note for note in log if not note.startswith(("enter", "leave", "adopt"))]


@pytest.mark.ranks(2)
def test_a_call_runs_on_a_side_stream_and_wait_orders_the_current_one(group):
    comm, gpu = connect(group)
    gpu.log.clear()
    gpu.stuck = True
    work = comm.all_reduce(tensor := torch.ones(2), async_op=True)
    assert on_streams(gpu.log) == [
        *("7 waits for 0", "keep 4 on 7", "ncclAllReduce on 7", "mark on 7", "event on 7")
    ]
    assert not work.is_completed()
    assert on_streams(notes(gpu, work.wait)) == ["0 waits for an event of 7"]
    assert work.wait() is tensor and not work.is_completed()  # the host did not wait
    gpu.stuck = False
    assert work.is_completed()
    assert notes(gpu, comm.all_reduce, tensor) == ["ncclAllReduce on 0", "mark on 0"]


@pytest.mark.ranks(2)
def test_a_plain_call_goes_behind_one_that_nobody_has_waited_for(group):
    comm, gpu = connect(group)
    gpu.stuck = True
    comm.all_reduce(tensor := torch.ones(2), async_op=True)
    log = on_streams(notes(gpu, comm.all_reduce, tensor))
    assert "ncclAllReduce on 7" in log and log[-1] == "0 waits for an event of 7"
    gpu.stuck = False


@pytest.mark.ranks(2)
def test_transfers_that_cross_reach_nccl_in_one_group_though_nobody_waits(group):
    comm, gpu = connect(group)
    out, peer = torch.zeros(1 << 21), 1 - group.rank
    given = out + group.rank + 1
    gpu.log.clear()
    comm.send(given, peer, async_op=True)
    comm.recv(out, peer, async_op=True)
    eventually(lambda: "event on 7" in gpu.log)
    calls = [note for note in gpu.log if note.startswith("nccl")]
    assert calls == ["ncclGroupStart", "ncclSend on 7", "ncclGroupEnd"]
    assert (out == peer + 1).all()


@pytest.mark.ranks(2)
def test_a_timeout_or_an_await_makes_the_host_wait(group):
    async def unstick_meanwhile(work):
        waiting = asyncio.ensure_future(work)
        await asyncio.sleep(0.02)
        assert not waiting.done()
        gpu.stuck = False
        return await waiting

    comm, gpu = connect(group)
    gpu.stuck = True
    work = comm.all_reduce(tensor := torch.ones(2), async_op=True)
    fails(GroupTimeoutError, work.wait, 0.01)
    assert asyncio.run(unstick_meanwhile(work)) is tensor


@pytest.mark.ranks(2)
def test_a_call_that_an_abort_ended_has_not_succeeded(group):
    comm, gpu = connect(group)
    gpu.stuck = True
    work = comm.all_reduce(torch.ones(2), async_op=True)
    group.barrier()
    comm.abort("no such layer")
    gpu.stuck = False
    assert work.is_completed()
    fails(AbortedError, work.wait)
