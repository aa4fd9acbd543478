"""`ray.util.collective` and Ray's direct tensor transport, on this package's communicator."""

from unittest import mock

import numpy as np
import pytest
import ray
import ray.experimental.collective
import ray.util.collective as col
import torch
from ray.exceptions import RayError
from ray.experimental.rdt.collective_tensor_transport import CollectiveCommunicatorMetadata
from ray.util.collective import allreduce as imported_early
from ray.util.collective.collective import get_group_handle
from ray.util.collective.types import ReduceOp

from stateless_pg import AbortedError, MismatchError
from stateless_pg.integrations.ray import register_backend
from stateless_pg.integrations.ray._collective import TensorTransport
from tests.integrations.ray.actors import calls_made, get, nccl_stand_in, on_ranks, run
from tests.integrations.ray.harness import on_ray
from tests.support import caught

INPUTS = np.array([[1.0, 8.0], [4.0, 2.0], [3.0, 5.0]])
REFERENCES = {"SUM": np.sum, "PRODUCT": np.prod, "MIN": np.min, "MAX": np.max}


def every_operation(actor, rank, make):
    register_backend()
    col.init_collective_group(3, rank, backend="stateless_pg")
    calls, found = calls_made(get_group_handle().comm), {}
    for name in REFERENCES:
        col.allreduce(found.setdefault(name, make(INPUTS[rank])), op=ReduceOp[name])
    col.reduce(found.setdefault("reduce", make(INPUTS[rank])), 1, op=ReduceOp.MIN)
    col.broadcast(found.setdefault("broadcast", make(INPUTS[rank])), 2)
    col.allgather(rows := [make([0.0, 0.0]) for _ in range(3)], make(INPUTS[rank]))
    shares = [make(INPUTS[rank] * share) for share in (1, 2, 3)]
    col.reducescatter(found.setdefault("scatter", make([0.0, 0.0])), shares, op=ReduceOp.MAX)
    found["message"] = make(INPUTS[rank])
    if rank < 2:
        (col.send, col.recv)[rank](found["message"], 1 - rank)
    col.barrier()
    col.destroy_collective_group()
    return {k: v.tolist() for k, v in found.items()}, [row.tolist() for row in rows], calls


def as_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("kind", ["torch", "numpy"])
@on_ray
def test_every_operation_passes_through_our_communicator(cluster, kind):
    make = {"torch": as_tensor, "numpy": np.array}[kind]
    for rank, (found, rows, calls) in enumerate(on_ranks(cluster.pool[:3], every_operation, make)):
        expected = {name: reduce(INPUTS, axis=0) for name, reduce in REFERENCES.items()} | {
            "reduce": INPUTS.min(0) if rank == 1 else INPUTS[rank],
            "broadcast": INPUTS[2],
            "scatter": INPUTS.max(0) * (rank + 1),
            "message": INPUTS[2 if rank == 2 else 0],
        }
        assert found == {name: value.tolist() for name, value in expected.items()}
        assert rows == INPUTS.tolist()
        collectives = ["all_reduce"] * 4 + ["reduce", "broadcast", "all_gather", "reduce_scatter"]
        assert calls == collectives + [["send"], ["recv"], []][rank]


@on_ray
def test_a_declared_group_refuses_bad_arrays_and_reads_those_of_the_object_store(cluster):
    def work(actor, rank, stored):
        with pytest.raises(ValueError, match="read-only"):
            col.allreduce(stored, "declared")
        with pytest.raises(ValueError, match="shape"):
            col.allgather([np.zeros(3), np.zeros(1)], stored, "declared")
        col.allgather(rows := [np.zeros(3), np.zeros(3)], stored, "declared")
        own = col.get_rank("declared")
        col.destroy_collective_group("declared")
        return own, np.stack(rows).tolist()

    actors = cluster.pool[:2]
    col.create_collective_group(actors, 2, [1, 0], "stateless_pg", "declared")
    rows = [[0.0, 1.0, 2.0]] * 2
    assert on_ranks(actors, work, ray.put(np.arange(3.0))) == [(1, rows), (0, rows)]


@on_ray
def test_direct_transport_moves_a_result_by_our_send_and_recv(cluster):
    def watch(actor, rank, name):
        actor.calls = calls_made(get_group_handle(name).comm)

    sender, receiver = actors = cluster.pool[:2]
    group = ray.experimental.collective.create_collective_group(actors, "stateless_pg")
    on_ranks(actors, watch, group.name)
    tensor = sender.scaled.options(tensor_transport="stateless_pg").remote(2)
    assert get(receiver.listed.remote(tensor)) == [2.0, 4.0, 6.0, 8.0]
    assert on_ranks(actors, lambda actor, rank: actor.calls) == [["send"], ["recv"]]
    ray.experimental.collective.destroy_collective_group(group)


def refuse(kind, rank, group="default"):
    """Makes one bad call. Ray itself refuses the first four."""
    good, long, stored = torch.ones(2), torch.ones(3), np.broadcast_to(np.ones(1), 2)
    return {
        "no tensor": lambda: imported_early(None, group),
        "short list": lambda: col.allgather([good], good, group_name=group),
        "no such root": lambda: col.broadcast(good, 2, group),
        "to itself": lambda: col.send(good, rank, group),
        "gathered shape": lambda: col.allgather([good, long], good, group),
        "scattered shape": lambda: col.reducescatter(good, [long, long], group),
        "read-only sum": lambda: col.allreduce(stored, group),
        "read-only message": lambda: col.recv(stored, 1 - rank, group),
        "other device": lambda: col.reduce(good.to("meta"), 0, group),
    }[kind]()


REFUSALS = ["no tensor", "short list", "no such root", "to itself", "gathered shape"]
REFUSALS += ["scattered shape", "read-only sum", "read-only message", "other device"]


@on_ray
def test_no_call_pairs_across_a_refusal_unless_every_rank_met_it(cluster):
    def go_on(kind, rank):
        tensor = torch.full((2,), rank + 1.0)
        if kind in ("to itself", "read-only message"):
            (col.send, col.recv)[rank](tensor, 1 - rank)
            return tensor.tolist() == [1, 1]
        col.allreduce(tensor)
        return tensor.tolist() == [3, 3]

    def work(actor, rank):
        for kind in REFUSALS:
            col.init_collective_group(2, rank, backend="stateless_pg")
            error = caught(refuse, kind, rank).error
            assert isinstance(error, ValueError) or kind in REFUSALS[:4]
            assert isinstance(error, RuntimeError) or kind == "no such root"
            assert go_on(kind, rank)
            if rank:
                caught(refuse, kind, rank)
            assert type(caught(go_on, kind, rank).error) is MismatchError, kind
            col.destroy_collective_group()

    on_ranks(cluster.pool[:2], work)


@on_ray
def test_a_refusal_counts_even_as_a_declared_groups_first_call(cluster):
    def work(actor, rank):
        if rank:
            caught(refuse, "no tensor", rank, "declared")
        error = caught(col.allreduce, torch.ones(1), "declared").error
        col.destroy_collective_group("declared")
        return type(error)

    col.create_collective_group(cluster.pool[:2], 2, [0, 1], "stateless_pg", "declared")
    assert on_ranks(cluster.pool[:2], work) == [MismatchError] * 2


@on_ray
def test_no_call_returns_before_the_gpu_has_finished_it(cluster):
    def work(actor, rank):
        def pair():
            return [torch.ones(2), torch.ones(2)]

        errors = []
        for call in (
            lambda: col.allreduce(torch.ones(2)),
            lambda: col.reduce(torch.ones(2)),
            lambda: col.broadcast(torch.ones(2), 1),
            lambda: col.allgather(pair(), torch.ones(2)),
            lambda: col.reducescatter(torch.ones(2), pair()),
            lambda: (col.recv, col.send)[rank](torch.ones(2), 1 - rank),
        ):
            col.init_collective_group(2, rank, backend="stateless_pg")
            actor.gpu.stuck = rank == 0
            if rank == 0:
                errors.append(caught(call).error)
            else:
                call()
                get_group_handle().comm.abort("as good as dead")
            col.destroy_collective_group()
        return errors

    with nccl_stand_in(actors := cluster.pool[:2]):
        assert [type(each) for each in on_ranks(actors, work)[0]] == [AbortedError] * 6


@on_ray
def test_a_task_gets_an_error_if_its_tensors_sender_goes_before_the_gpu_has_it(cluster):
    def go_after_sending(actor, name):
        own = get_group_handle(name)
        send = own.send
        own.send = lambda *args: (send(*args), own.comm.abort("as good as dead"))

    with nccl_stand_in(actors := cluster.pool[:2]):
        group = ray.experimental.collective.create_collective_group(actors, "stateless_pg")
    sender, receiver = actors
    get(run(sender, go_after_sending, group.name))
    get(run(receiver, lambda actor: setattr(actor.gpu, "stuck", True)))
    tensor = sender.scaled.options(tensor_transport="stateless_pg").remote(2)
    with pytest.raises(RayError, match="as good as dead"):
        get(receiver.listed.remote(tensor))
    ray.experimental.collective.destroy_collective_group(group)


@on_ray
def test_a_transfer_that_fails_before_its_recv_leaves_no_tensor_for_the_next(cluster):
    def work(actor, rank):
        col.init_collective_group(2, rank, backend="stateless_pg")
        transport, tensors = TensorTransport(), [torch.ones(2)]
        contents = transport.extract_tensor_transport_metadata("first", tensors)
        route = CollectiveCommunicatorMetadata("default", src_rank=0, dst_rank=1)
        if rank == 0:
            error = caught(transport.send_multiple_tensors, tensors, contents, route).error
        else:
            with mock.patch("torch.empty", side_effect=MemoryError), pytest.raises(MemoryError):
                transport.recv_multiple_tensors("first", contents, route)
            error = caught(transport.recv_multiple_tensors, "second", contents, route).error
        col.destroy_collective_group()
        return type(error)

    assert on_ranks(cluster.pool[:2], work) == [AbortedError] * 2
