"""torch's ways of training in parallel give the weights that one process gets."""

import os
import signal

import pytest
import torch
import torch._dynamo  # once, before the ranks fork
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from stateless_pg import PeerLostError
from stateless_pg.integrations.torch_distributed import to_process_group
from tests.integrations.torch_backend.support import on_each_backend, start
from tests.support import caught
from tests.support.groups import expect

#: A bucket for each parameter, so that several calls are made in one `backward`.
SMALL_BUCKETS = {"bucket_cap_mb": 1e-5}


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5)).double()


def batch(step, rank=0, size=1):
    seeded = torch.Generator().manual_seed(step)
    return torch.randn(12, 6, dtype=torch.float64, generator=seeded).chunk(size)[rank]


def weights(net):
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in net.parameters()]


def trained(net, rank=0, size=1, device="cpu"):
    for step in range(3):
        net(batch(step, rank, size).to(device)).square().mean().backward()
        with torch.no_grad():
            for parameter in net.parameters():
                parameter -= 0.5 * parameter.grad
        net.zero_grad()
    return weights(net)


def sharded(net, mesh):
    for part in (net[0], net[2], net):
        fully_shard(part, mesh=mesh)
    return net


def tensor_parallel(net, mesh):
    return parallelize_module(net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def _twice(state, bucket):
    """A hook whose callback makes a collective of its own, as PowerSGD's does."""

    def again(future):
        second = dist.all_reduce(future.value(), dist.ReduceOp.AVG, async_op=True)
        return second.get_future().wait()[0]

    return allreduce_hook(None, bucket).then(again)


@on_each_backend
@pytest.mark.ranks(3)
def test_ddp(group, backend):
    rank, size = start(group, backend)
    expected = trained(model())
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        net = DistributedDataParallel(model(seed=rank), **SMALL_BUCKETS, **options)
        assert_close(trained(net, rank, size), expected)
    net = DistributedDataParallel(model(seed=rank), **SMALL_BUCKETS)
    net.register_comm_hook(None, _twice)
    assert_close(trained(net, rank, size), expected)


@pytest.mark.ranks(2)
def test_ddp_needs_no_default_group(group):
    pg = to_process_group(group, "stateless")
    net = DistributedDataParallel(model(seed=group.rank), process_group=pg)
    assert_close(trained(net, group.rank, 2), trained(model()))
    assert not dist.is_initialized()


@on_each_backend
@pytest.mark.ranks(2)
def test_fsdp2_tensor_parallelism_and_a_checkpoint_from_one_to_the_other(group, backend, tmp_path):
    rank, size = start(group, backend)
    mesh, expected = init_device_mesh("cpu", (size,)), trained(model())
    assert_close(trained(tensor_parallel(model(), mesh)), expected)
    net = sharded(model(), mesh)
    assert_close(trained(net, rank, size), expected)
    checkpoint.save(net.state_dict(), checkpoint_id=tmp_path)
    for other in (tensor_parallel(model(seed=1), mesh), model(seed=2)):
        checkpoint.load(other.state_dict(), checkpoint_id=tmp_path)
        assert_close(weights(other), expected)


@pytest.mark.ranks(2)
def test_state_dicts_that_ask_which_devices_the_group_serves(group, tmp_path):
    rank, size = start(group)
    net = sharded(model(seed=1), init_device_mesh("cpu", (size,)))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(net, {} if rank else model().state_dict(), options=options)
    assert_close(weights(net), weights(model()))
    checkpoint.async_save(net.state_dict(), checkpoint_id=tmp_path).result()
    checkpoint.load((other := model(seed=2)).state_dict(), checkpoint_id=tmp_path)
    assert_close(weights(other), weights(model()))


@pytest.mark.ranks(2)
def test_a_pipeline(group):
    rank, size = start(group)
    net, whole = model(), model()
    stage = PipelineStage([net[:2], net[2:]][rank], rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    schedule.step(target=torch.zeros(12, 5).double()) if rank else schedule.step(batch(0))
    whole(batch(0)).square().mean().backward()
    assert_close(net[2 * rank].weight.grad, whole[2 * rank].weight.grad)


@on_each_backend
@pytest.mark.ranks(4)
def test_hsdp(group, backend):
    rank, size = start(group, backend)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert mesh.get_group("shard").engine.cpu.collectives.backend == backend
    assert_close(trained(sharded(model(), mesh), rank, size), trained(model()))


@pytest.mark.long
@pytest.mark.ranks(2)
def test_compiled_ddp_and_tensor_parallelism(group):
    rank, size = start(group)
    expected = trained(model())
    net = torch.compile(DistributedDataParallel(model(seed=rank)), backend="aot_eager")
    assert_close(trained(net, rank, size), expected)
    net = tensor_parallel(model(), init_device_mesh("cpu", (size,)))
    assert_close(trained(torch.compile(net, backend="aot_eager", fullgraph=True)), expected)


@on_each_backend
@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
@pytest.mark.ranks(3, may_die=[1])
def test_a_killed_rank_is_named_from_inside_backward(group, backend, kind):
    rank, size = start(group, backend)
    if kind == "ddp":
        net = DistributedDataParallel(model(), **SMALL_BUCKETS)
    else:
        net = sharded(model(), init_device_mesh("cpu", (size,)))
    trained(net, rank, size)
    loss = net(batch(0, rank, size)).sum()
    group.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    expect(caught(loss.backward), PeerLostError, [1], "rank 1")
