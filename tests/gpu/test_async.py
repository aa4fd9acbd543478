import asyncio
import os
import signal

import pytest
import torch

from stateless_pg import GroupTimeoutError, PeerLostError, PyNcclCommunicator
from stateless_pg.testing import run_ranks
from tests.gpu.support import SECONDS, on_gpus, take_gpu
from tests.gpu.test_streams import BUSY_CYCLES


def _ordering(group, device):
    with PyNcclCommunicator(group, device) as comm:
        tensor = torch.zeros(1 << 20, device=device)
        comm.all_reduce(tensor, async_op=True).wait(timeout=SECONDS)
        torch.cuda._sleep(BUSY_CYCLES * 5)
        work = comm.all_reduce(tensor.fill_(group.rank + 1), async_op=True)
        doubled = work.wait() * 2
        return work.is_completed(), doubled.unique().tolist(), work.is_completed()


def test_a_call_follows_the_current_stream_and_wait_holds_only_that_stream():
    assert on_gpus(_ordering, 2) == [(False, [6.0], True)] * 2


def _overlap(group, device):
    async def finish(work):
        return (await work).unique().tolist()

    with PyNcclCommunicator(group, device) as comm:
        tensor, other = torch.ones(1 << 20, device=device), torch.ones(8, device=device)
        comm.all_reduce(tensor, async_op=True).wait(timeout=SECONDS)
        assert (other + 1).sum().item() == 16  # a kernel's first use may wait for the device
        if group.rank == 1:
            group.barrier()
        work = comm.all_reduce(tensor, async_op=True)
        if group.rank == 0:
            assert (other + 1).sum().item() == 16
            with pytest.raises(GroupTimeoutError, match="goes on"):
                work.wait(timeout=0.05)
            group.barrier()
        return asyncio.run(finish(work))


def test_the_caller_computes_while_its_call_waits_for_a_peer():
    assert on_gpus(_overlap, 2) == [[4.0]] * 2


def _graph(group, device):
    with PyNcclCommunicator(group, device) as comm:
        tensor, graph = torch.ones(64, device=device), torch.cuda.CUDAGraph()
        comm.all_reduce(tensor, async_op=True).wait()
        comm.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            comm.all_reduce(tensor, async_op=True).wait().add_(1)
        for _ in range(2):
            graph.replay()
        comm.synchronize()
        graph.reset()
        return tensor.unique().tolist()


def test_a_call_and_its_wait_can_be_captured():
    assert on_gpus(_graph, 2) == [[11.0]] * 2


def _death(group):
    device = take_gpu(group.rank, 2)
    comm, tensor = PyNcclCommunicator(group, device), torch.ones(4, device=device)
    comm.all_reduce(tensor, async_op=True).wait(timeout=SECONDS)
    comm.synchronize()
    if group.rank == 1:
        group.recv_obj(0)
        os.kill(os.getpid(), signal.SIGKILL)
    work = comm.all_reduce(tensor, async_op=True)
    with pytest.raises(PeerLostError) as raised:
        group.send_obj("go", 1)
        work.wait(timeout=SECONDS)
    return raised.value.ranks


def test_a_killed_peer_is_named_by_wait():
    options = {"start_method": "spawn", "timeout": SECONDS, "may_die": [1]}
    assert run_ranks(_death, 2, **options) == [[1], None]
