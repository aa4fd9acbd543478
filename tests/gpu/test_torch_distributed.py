import torch
import torch.distributed as dist

from stateless_pg.integrations.torch_distributed import (
    stateless_destroy_torch_distributed_process_group,
    stateless_init_torch_distributed_process_group,
    to_process_group,
)
from stateless_pg.testing import get_open_port
from tests.gpu.support import on_gpus


def _use(pg, device):
    summed = torch.full((1000,), pg.rank() + 1.0, device=device)
    copied = summed.clone()
    dist.all_reduce(summed, group=pg)
    dist.broadcast(copied, group=pg, group_src=1)
    return summed.unique().tolist() + copied.unique().tolist()


def _from_a_group(group, device):
    made = [to_process_group(group, backend) for backend in ("nccl", "nccl", "gloo")]
    values = [_use(pg, device) for pg in made]
    group.barrier()
    for pg in made:
        stateless_destroy_torch_distributed_process_group(pg)
    group.barrier()
    return values, dist.is_initialized()


def test_several_torch_groups_come_from_one_of_ours():
    assert on_gpus(_from_a_group, 2) == [([[3, 2]] * 3, False)] * 2


def _from_an_address(group, device, port):
    pg = stateless_init_torch_distributed_process_group("127.0.0.1", port, group.rank, 2, "nccl")
    values, objects = _use(pg, device), [None, None]
    dist.all_gather_object(objects, group.rank, pg)
    stateless_destroy_torch_distributed_process_group(pg)
    return values, objects, dist.is_initialized()


def test_an_nccl_group_comes_from_an_address():
    assert on_gpus(_from_an_address, 2, get_open_port()) == [([3, 2], [0, 1], False)] * 2
