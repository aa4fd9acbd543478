"""`CompiledGraphCommunicator`, in a real graph and method by method."""

import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import RayChannelError
from ray.experimental.collective import allgather, allreduce, reducescatter
from ray.experimental.util.types import ReduceOp

from stateless_pg.integrations.ray import CompiledGraphCommunicator, _compiled_graph
from tests.integrations.ray.actors import calls_made, get, on_ranks, run
from tests.integrations.ray.harness import on_ray
from tests.support import caught


def initialize(actor, rank, communicator):
    actor.graph = communicator
    communicator.initialize(rank)


@on_ray
def test_a_graphs_collectives_pass_through_our_communicator(cluster):
    def watch(actor, rank):
        [own] = _compiled_graph._initialized
        actor.calls = calls_made(own._comm)

    actors = cluster.pool[:2]
    communicator = CompiledGraphCommunicator(actors)
    with InputNode() as factors:
        nodes = [actor.scaled.bind(factors[rank]) for rank, actor in enumerate(actors)]
        nodes = allreduce.bind(nodes, ReduceOp.MAX, transport=communicator)
        nodes = allgather.bind(nodes, transport=communicator)
        nodes = reducescatter.bind(nodes, transport=communicator)
        outputs = [actor.listed.bind(node) for actor, node in zip(actors, nodes, strict=True)]
    graph = MultiOutputNode(outputs).experimental_compile()
    on_ranks(actors, watch)
    assert get(graph.execute(1, 3)) == [[6.0, 12.0, 18.0, 24.0]] * 2
    assert get(graph.execute(5, -1)) == [[10.0, 20.0, 30.0, 40.0]] * 2
    graph.teardown()
    communicator.destroy()
    calls = ["all_reduce", "all_gather", "reduce_scatter"] * 2
    assert on_ranks(actors, lambda actor, rank: actor.calls) == [calls] * 2


@on_ray
def test_destroy_frees_an_actor_whose_peer_skipped_the_collective(cluster):
    actors = cluster.pool[
        ::2
    ]  # on one node: Ray's raylet can crash on a result in flight at teardown
    communicator = CompiledGraphCommunicator(actors)
    with InputNode() as factors:
        nodes = [actor.scaled.bind(factors[rank]) for rank, actor in enumerate(actors)]
        nodes = allreduce.bind(nodes, transport=communicator)
    graph = MultiOutputNode(nodes).experimental_compile()
    outputs = graph.execute(1, None)
    communicator.destroy()
    with pytest.raises((RayChannelError, TypeError)):  # Ray reports whichever it reads first
        get(outputs)
    with pytest.raises(RayChannelError, match="ClosedError"):
        get(graph.execute(1, 1)[0])
    graph.teardown()


@on_ray
def test_the_rest_of_the_interface_works_though_cpu_graphs_do_not_call_it(cluster):
    def work(actor, rank):
        own, given = actor.graph, torch.empty(2, 2)
        reduced = {}
        for op in ReduceOp:
            own.allreduce(torch.tensor([3.0 + 2 * rank]), total := torch.empty(1), op)
            reduced[op.name] = total.item()
        assert reduced == {"SUM": 8, "PRODUCT": 15, "MAX": 5, "MIN": 3, "AVG": 4}
        assert (own.get_self_rank(), own.get_world_size()) == (rank, 2)
        assert own.get_rank(ray.get_runtime_context().current_actor) == rank
        if rank == 0:
            with own.send_stream:
                own.send(torch.eye(2), 1)
                own.send(torch.arange(3), 1)
            return None
        with own.recv_stream:
            assert own.recv((2, 2), torch.float32, 0, lambda shape, dtype: given) is given
            return given.tolist(), own.recv((3,), torch.int64, 0).tolist()

    actors = cluster.pool[1::-1]
    communicator = CompiledGraphCommunicator(actors)
    assert communicator.get_actor_handles() == actors and communicator.get_self_rank() is None
    assert communicator.get_transport_name() == "cpu"
    with pytest.raises(ValueError, match="not one of"):
        communicator.get_rank(cluster.pool[2])
    with pytest.raises(RayChannelError, match="not been initialized"):
        communicator.send(torch.ones(1), 0)
    on_ranks(actors, initialize, communicator)
    assert on_ranks(actors, work) == [None, ([[1.0, 0.0], [0.0, 1.0]], [0, 1, 2])]

    waiting = run(actors[0], lambda actor: caught(actor.graph.recv, (1,), torch.int8, 1))
    communicator.destroy()
    error = get(waiting).error
    assert type(error) is RayChannelError and "PeerLostError" in str(error)
    late = on_ranks(actors, lambda actor, rank: caught(actor.graph.send, torch.ones(1), 0))
    assert all(type(error) is RayChannelError and "ClosedError" in str(error) for error, *_ in late)
