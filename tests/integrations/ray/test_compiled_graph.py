"""`CompiledGraphCommunicator`, in a real graph and method by method."""

import contextlib
from unittest import mock

import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import RayChannelError, RayTaskError
from ray.experimental.channel.torch_tensor_accelerator_channel import _TorchTensorAcceleratorChannel
from ray.experimental.collective import allgather, allreduce, reducescatter
from ray.experimental.util.types import ReduceOp

from stateless_pg.integrations.ray import CompiledGraphCommunicator, _compiled_graph
from tests.integrations.ray.actors import calls_made, get, nccl_stand_in, on_ranks, run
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
    roll_call = "all_gather"
    calls = [roll_call, "all_reduce", roll_call, "all_gather", roll_call, "reduce_scatter"] * 2
    assert on_ranks(actors, lambda actor, rank: actor.calls) == [calls] * 2


def outcomes(refs):
    found = []
    for ref in refs:
        try:
            found.append(get(ref).tolist())
        except RayTaskError as error:
            found.append(error)
    return found


@pytest.mark.parametrize("backend", ["shm", "nccl"])
@on_ray
def test_a_step_whose_input_raises_fails_alone_and_later_ones_are_right(cluster, backend):
    """Each step gives the actors one factor, and a token for each collective that may spoil it."""
    actors, collectives = cluster.pool[::2], (allreduce, allgather, reducescatter)
    with nccl_stand_in(actors) if backend == "nccl" else contextlib.nullcontext():
        communicator = CompiledGraphCommunicator(actors)
        with InputNode() as given:
            nodes = [actor.scaled.bind(given[0]) for actor in actors]
            for place, collective in enumerate(collectives):
                nodes = [
                    actor.unless_none.bind(node, given[1 + 2 * place + rank])
                    for rank, (actor, node) in enumerate(zip(actors, nodes, strict=True))
                ]
                nodes = collective.bind(nodes, transport=communicator)
        graph = MultiOutputNode(nodes).experimental_compile()
    faults = [{1: None}, {}, {0: None}, {3: None}, {4: None}, {}, {2: "text"}, {0: None, 1: None}]
    faults += [{0: None, 5: None}, {}]
    in_flight = [
        graph.execute(step, *(fault.get(place, 0) for place in range(6)))
        for step, fault in enumerate(faults, 1)
    ]
    found = [outcomes(refs) for refs in in_flight]
    for step, (fault, both) in enumerate(zip(faults, found, strict=True), 1):
        if fault:
            kind = ValueError if "text" in fault.values() else TypeError
            assert all(isinstance(each, kind) for each in both), (step, both)
        else:
            assert both == [[4.0 * step * n for n in (1, 2, 3, 4)]] * 2
    assert all("in unless_none" in str(each) for each in found[0])
    # The peer fails at once, and not only when the next step comes.
    assert isinstance(outcomes(graph.execute(1, 0, None, 0, 0, 0, 0))[0], TypeError)
    graph.teardown()


@on_ray
def test_an_error_crosses_an_edge_of_ours_in_its_own_step(cluster):
    def allow_cpu_tensors(actor, rank):
        calls = {f"ensure_registered_as_{end}": lambda _: None for end in ("writer", "reader")}
        actor.edges = mock.patch.multiple(_TorchTensorAcceleratorChannel, **calls)
        actor.edges.start()

    def watch(actor, rank):
        [own] = _compiled_graph._initialized
        actor.calls = calls_made(own._comm)

    sender, receiver = actors = cluster.pool[::2]
    on_ranks(actors, allow_cpu_tensors)
    communicator = CompiledGraphCommunicator(actors)
    as_on_gpus = mock.patch.object(
        CompiledGraphCommunicator, "get_transport_name", lambda self: "accelerator"
    )
    with nccl_stand_in(actors), as_on_gpus:
        with InputNode() as factor:
            made = sender.scaled.bind(factor[0]).with_tensor_transport(communicator)
            nodes = [sender.scaled.bind(factor[1]), receiver.unless_none.bind(made, 0)]
            nodes = allreduce.bind(nodes, transport=communicator)
        graph = MultiOutputNode(nodes).experimental_compile()
    on_ranks(actors, watch)
    found = [outcomes(refs) for refs in [graph.execute(factor, 0) for factor in (1, None, 100)]]
    assert found[::2] == [[[1, 2, 3, 4]] * 2, [[100, 200, 300, 400]] * 2]
    assert all(isinstance(each, TypeError) for each in found[1])
    sent, received = on_ranks(actors, lambda actor, rank: actor.calls)
    assert sent.count("send") == received.count("recv") == 2
    graph.teardown()
    on_ranks(actors, lambda actor, rank: actor.edges.stop())


@on_ray
def test_teardown_frees_the_communicator_and_the_next_graph_can_use_it_again(cluster):
    # On one node: Ray's raylet can crash on a result in flight at teardown.
    actors = cluster.pool[::2]
    communicator = CompiledGraphCommunicator(actors)
    for ending in ("teardown", "destroy"):
        with InputNode() as factor:
            nodes = [actor.scaled.bind(factor) for actor in actors]
            nodes = allreduce.bind(nodes, transport=communicator)
        graph = MultiOutputNode(nodes).experimental_compile()
        assert outcomes(graph.execute(1)) == [[2, 4, 6, 8]] * 2
        if ending == "destroy":
            communicator.destroy()
            with pytest.raises(RayChannelError, match="ClosedError"):
                get(graph.execute(1)[0])
        graph.teardown()
        assert on_ranks(actors, lambda actor, rank: len(_compiled_graph._initialized)) == [0, 0]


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
