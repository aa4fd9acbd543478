"""Two Ray actors that share a real GPU."""

import contextlib
import os

import pytest
import ray
import ray.util.collective as col
import torch

from stateless_pg.devices import cuda_device_count_stateless
from stateless_pg.integrations.ray import (
    ActorGroup,
    CompiledGraphCommunicator,
    create_nccl_communicator_in_ray,
)
from tests.gpu.support import SECONDS
from tests.integrations.ray.actors import Worker, run
from tests.integrations.ray.harness import Driver, on_ray


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Driver("1", seconds=SECONDS)) as driver:
        yield driver


@contextlib.contextmanager
def pair():
    with ActorGroup.create(Worker, 2, num_gpus=0.5) as group:
        # NCCL allows one rank for each GPU of a host.
        group.call(lambda actor: os.environ.update(NCCL_HOSTID=f"actor-{os.getpid()}"))
        yield group


def on_ranks(group, function, *args):
    return ray.get(
        [run(actor, function, r, *args) for r, actor in enumerate(group)], timeout=SECONDS
    )


@on_ray
def test_in_an_actor_the_count_follows_the_variable(cluster):
    def counts(actor):
        found, own = [cuda_device_count_stateless()], os.environ["CUDA_VISIBLE_DEVICES"]
        for setting in ("", own, "-1"):
            os.environ["CUDA_VISIBLE_DEVICES"] = setting
            found.append(cuda_device_count_stateless())
        return found, torch.cuda.is_initialized()

    with ActorGroup.create(Worker, 1, num_gpus=1) as group:
        assert group.call(counts) == [([1, 0, 1, 0], False)]


@on_ray
def test_each_way_in_runs_on_the_actors_gpu(cluster):
    def by_name(actor, rank):
        with create_nccl_communicator_in_ray(rank, 2, "gpus") as comm:
            total = comm.all_reduce(torch.tensor([rank + 1], device="cuda"))
            comm.synchronize()
            return comm.backend, total.item()

    def by_rays_collectives(actor, rank):
        col.init_collective_group(2, rank, backend="stateless_pg")
        rows = [torch.zeros(1, device="cuda") for _ in range(2)]
        col.allgather(rows, torch.tensor([rank + 1.0], device="cuda"))
        col.barrier()
        col.destroy_collective_group()
        return torch.cat(rows).tolist()

    with pair() as group:
        assert on_ranks(group, by_name) == [("nccl", 3)] * 2
        assert on_ranks(group, by_rays_collectives) == [[1.0, 2.0]] * 2
        group.connect("all")
        assert group.call("add_up", "all") == [3, 3]
        assert [report.device for report in group.set_numa_affinity()] == [0, 0]


@on_ray
def test_the_graph_communicator_sends_and_receives_on_streams_of_its_own(cluster):
    def work(actor, rank, own):
        own.initialize(rank)
        tensor, default = torch.full((4,), rank + 1.0, device="cuda"), torch.cuda.current_stream()
        own.allreduce(tensor, tensor)
        with own.recv_stream if rank else own.send_stream:
            assert torch.cuda.current_stream() != default
            if rank:
                return own.recv((4,), torch.float32, 0).tolist()
            own.send(tensor, 1)
        torch.cuda.synchronize()
        return tensor.tolist()

    with pair() as group:
        communicator = CompiledGraphCommunicator(group)
        assert communicator.get_transport_name() == "accelerator"
        assert on_ranks(group, work, communicator) == [[3.0] * 4] * 2
        communicator.destroy()
