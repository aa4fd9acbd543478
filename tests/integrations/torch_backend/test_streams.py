"""The backend's code for GPUs, on CPU tensors that pass for a GPU's and a stand-in for NCCL."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from stateless_pg.integrations.torch_distributed import _engine, _works
from tests.integrations.torch_backend.support import start
from tests.support import cuda_stand_in


def pretend(group):
    """Returns the list to which each communicator's GPU is added as it is made."""
    start(group)
    gpus = []

    def connect(group, device, **options):
        comm, gpu = cuda_stand_in.connect(group)
        gpus.append(gpu)
        return comm

    # Each rank is a process of its own, so nothing needs undoing.
    torch.Tensor.is_cuda, torch.Tensor.is_cpu = True, False
    _engine.PyNcclCommunicator = connect
    _works.Future = mock.Mock(side_effect=lambda devices: torch.futures.Future())
    return gpus


@pytest.mark.ranks(2)
def test_the_first_call_connects_and_a_wait_orders_the_waiters_stream(group):
    gpus = pretend(group)
    dist.barrier()
    assert not gpus
    dist.all_reduce(tensor := torch.ones(2))
    gpu, _ = gpus
    gpu.stream.gpu = gpu
    parts = [torch.zeros(2), torch.zeros(2)]
    summed = dist.all_reduce(tensor, async_op=True)
    gathered = dist.all_gather(parts, tensor, async_op=True)
    with gpu.using(cuda_stand_in.Stream(3, gpu)):
        gpu.log.clear()
        gathered.wait()
        assert gpu.log == ["3 waits for an event of 0"]
    assert summed.get_future().value() == [tensor] and gathered.is_completed()
    assert torch.stack(parts).unique().item() == 4
    gpu.stuck = True
    dist.all_reduce(tensor, async_op=True)
    gpu.log.clear()
    dist.all_to_all(parts, [tensor, tensor])  # which first copies its inputs, on this stream
    assert gpu.log[:2] == ["event on 7", "0 waits for an event of 7"]
    gpu.stuck = False
    dist.destroy_process_group()


@pytest.mark.ranks(2)
def test_sends_with_tags_go_by_way_of_the_cpu(group):
    gpus, peer = pretend(group), 1 - group.rank
    got = torch.zeros(2, 1)
    sends = [dist.isend(torch.tensor([10.0 * tag + peer]), peer, tag=tag) for tag in (1, 2)]
    assert (dist.recv(got[1], peer, tag=2), dist.recv(got[0], peer, tag=1)) == (peer, peer)
    assert all(send.wait() for send in sends) and not gpus
    assert got.view(-1).tolist() == [10 + group.rank, 20 + group.rank]
    first, second = (dist.isend, dist.irecv)[group.rank], (dist.irecv, dist.isend)[group.rank]
    works = dist.batch_isend_irecv(
        [dist.P2POp(first, got[0], peer), dist.P2POp(second, got[1], peer)]
    )
    assert all(work.wait() for work in works) and got.view(-1).tolist() == [10, 21]
    assert "ncclSend on 7" in gpus[1].log
    with pytest.raises(NotImplementedError, match="receive from any rank into a GPU's tensor"):
        dist.irecv(got)
    dist.barrier()
