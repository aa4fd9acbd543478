"""Two Ray actors that share a real GPU."""

import contextlib
import importlib.util
import os
import time

import pytest
import ray
import ray.experimental.collective
import ray.util.collective as col
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import RayError
from ray.util.collective.collective import get_group_handle

from stateless_pg import PeerLostError
from stateless_pg.devices import cuda_device_count_stateless
from stateless_pg.integrations.ray import (
    ActorGroup,
    CompiledGraphCommunicator,
    create_nccl_communicator_in_ray,
    get_communicator,
)
from tests.gpu.support import SECONDS
from tests.integrations.ray.actors import Worker, run
from tests.integrations.ray.harness import Driver, on_ray
from tests.support import caught


@pytest.fixture(scope="module")
def cluster():
    with contextlib.closing(Driver("1", seconds=SECONDS)) as driver:
        yield driver


class OnGpu(Worker):
    def scaled(self, factor):
        return super().scaled(factor).cuda()

    def same(self, tensor):
        return tensor


def die_soon(*_):
    time.sleep(1)  # for the peer's kernel to be waiting
    os._exit(1)


@contextlib.contextmanager
def pair(kind=Worker):
    with ActorGroup.create(kind, 2, num_gpus=0.5) as group:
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


@on_ray
def test_a_task_never_gets_a_tensor_whose_sender_died(cluster):
    def transfer():
        tensor = sender.scaled.options(tensor_transport="stateless_pg").remote(2)
        return ray.get(receiver.listed.remote(tensor), timeout=SECONDS)

    with pair(ray.remote(enable_tensor_transport=True)(OnGpu)) as group:
        sender, receiver = group
        name = ray.experimental.collective.create_collective_group(list(group), "stateless_pg").name
        assert transfer() == [2, 4, 6, 8]  # so that NCCL has connected, and the next only enqueues
        group.call_rank(0, lambda actor: setattr(get_group_handle(name), "send", die_soon))
        with pytest.raises(RayError):
            transfer()
        ray.experimental.collective.destroy_collective_group(name)


@pytest.mark.parametrize("way", ["ray.util.collective", "ActorGroup"])
@on_ray
def test_no_sum_is_returned_once_its_peer_has_died(cluster, way):
    def add_up(actor):
        tensor = torch.ones(1, device="cuda")
        if way == "ActorGroup":
            return get_communicator("all").all_reduce(tensor)
        col.allreduce(tensor)
        return tensor

    with pair() as group:
        group.connect("all")
        on_ranks(group, lambda actor, rank: col.init_collective_group(2, rank, "stateless_pg"))
        group.call(lambda actor: add_up(actor).item())
        run(group[1], die_soon)
        assert isinstance(caught(group.call_rank, 0, add_up).error.__cause__, PeerLostError)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="Ray needs CuPy for such a graph")
@on_ray
def test_a_graphs_step_that_raises_fails_alone_across_edges_and_collectives(cluster):
    with pair(OnGpu) as group:
        communicator = CompiledGraphCommunicator(group)
        with InputNode() as factors:
            sent = group[0].scaled.bind(factors[0]).with_tensor_transport(communicator)
            nodes = [group[0].scaled.bind(factors[1]), group[1].same.bind(sent)]
            nodes = ray.experimental.collective.allreduce.bind(nodes, transport=communicator)
            nodes = [actor.listed.bind(node) for actor, node in zip(group, nodes, strict=True)]
        graph = MultiOutputNode(nodes).experimental_compile()
        *failed, last = [graph.execute(*each) for each in [(None, 1), (10, None), (100, 100)]]
        for refs in failed:
            with pytest.raises(TypeError):
                ray.get(refs, timeout=SECONDS)
        assert ray.get(last, timeout=SECONDS) == [[200, 400, 600, 800]] * 2
        graph.teardown()
