import itertools
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from stateless_pg import PeerLostError
from stateless_pg.integrations.torch_distributed import (
    BackendOptions,
    stateless_destroy_torch_distributed_process_group,
    stateless_init_torch_distributed_process_group,
    to_process_group,
)
from stateless_pg.testing import get_open_port, run_ranks
from tests.gpu.support import SECONDS, on_gpus, take_gpu
from tests.gpu.test_streams import BUSY_CYCLES
from tests.integrations.torch_backend import support
from tests.integrations.torch_backend import test_training as training

start = partial(support.start, seconds=SECONDS)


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


def _collectives(group, device):
    rank, size = start(group)
    for where, async_op in itertools.product(("cpu", device), (False, True)):
        own, both = torch.full((4,), rank + 1.0, device=where), torch.zeros(8, device=where)
        summed, copied, share, swapped = (own.clone() for _ in range(4))
        parts, pair = [own.clone(), own.clone()], [own.clone(), own.clone()]
        calls = [
            partial(dist.all_reduce, summed),
            partial(dist.broadcast, copied, 1),
            partial(dist.all_gather_into_tensor, both, own),
            partial(dist.all_gather, parts, own),
            partial(dist.reduce_scatter, share, [own, 2 * own]),
            partial(dist.all_to_all_single, swapped, own),
            partial(dist.all_reduce_coalesced, pair),
            dist.barrier,
        ]
        for work in filter(None, [call(async_op=async_op) for call in calls]):
            work.wait()
        found = [summed, copied, *both.chunk(size), *parts, share, *swapped.chunk(size), *pair]
        assert [t.unique().item() for t in found] == [3, 2, 1, 2, 1, 2, 3 * rank + 3, 1, 2, 3, 3]
    dist.all_gather_object(ranks := [None, None], rank)
    dist.destroy_process_group()
    return ranks


def test_one_group_of_the_backend_serves_the_cpu_and_a_gpu():
    assert on_gpus(_collectives, 2) == [[0, 1]] * 2


def _streams(group, device):
    start(group)
    tensor, other = torch.zeros(1 << 20, device=device), torch.cuda.Stream()
    parts = [tensor.clone(), tensor.clone()]
    dist.all_reduce(tensor)
    torch.cuda._sleep(BUSY_CYCLES * 5)
    future = dist.all_reduce(tensor.fill_(1), async_op=True).get_future()
    doubled = future.then(lambda done: done.value()[0] * 2).wait()
    work = dist.all_gather(parts, doubled, async_op=True)
    with torch.cuda.stream(other):
        work.wait()
        return torch.stack(parts).unique().tolist()


def test_a_future_and_a_wait_order_the_stream_that_uses_them():
    assert on_gpus(_streams, 2) == [[4]] * 2


def _transfers(group, device):
    rank, size = group.rank, group.world_size
    place = {"store": dist.HashStore(), "rank": rank, "world_size": size, "device_id": device}
    dist.init_process_group("stateless", pg_options=BackendOptions(group=group), **place)
    own = torch.full((1 << 22,), float(rank), device=device)
    first, ring, tagged = (own.clone() for _ in range(3))
    if rank < 2:  # the group's first call, which rank 2 does not make
        (dist.recv if rank else dist.send)(first, 1 - rank)
    after, before = (rank + 1) % size, (rank - 1) % size
    ops = [dist.P2POp(dist.isend, own, after), dist.P2POp(dist.irecv, ring, before)]
    ops += [
        dist.P2POp(dist.isend, own, before, tag=1),
        dist.P2POp(dist.irecv, tagged, after, tag=1),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return [each.unique().item() for each in (first, ring, tagged)]


def test_sends_between_some_ranks_in_a_ring_and_with_tags():
    assert on_gpus(_transfers, 3) == [[0, 2, 1], [0, 0, 2], [2, 1, 0]]


def _training(group, device):
    rank, size = start(group)
    expected, mesh = training.trained(training.model()), init_device_mesh("cuda", (size,))

    def check(wrap, *share):
        found = training.trained(wrap(training.model().to(device)), *share, device=device)
        torch.testing.assert_close(found, expected, check_device=False)

    check(partial(DistributedDataParallel, **training.SMALL_BUCKETS), rank, size)
    check(partial(training.sharded, mesh=mesh), rank, size)
    check(partial(training.tensor_parallel, mesh=mesh))


def test_ddp_fsdp2_and_tensor_parallelism_match_one_process():
    on_gpus(_training, 2)


def _killed(group):
    device = take_gpu(*start(group))
    net = DistributedDataParallel(training.model().to(device))
    training.trained(net, device=device)
    torch.cuda.synchronize()
    group.barrier()
    if group.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(PeerLostError) as raised:
        training.trained(net, device=device)
        dist.barrier()
    return raised.value.ranks


def test_a_rank_that_is_killed_under_ddp_is_named():
    assert run_ranks(_killed, 2, start_method="spawn", timeout=SECONDS, may_die=[1]) == [[1], None]
