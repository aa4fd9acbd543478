"""`ray.util.collective` and Ray's direct tensor transport, on this package's communicator."""

import numpy as np
import pytest
import ray
import ray.experimental.collective
import ray.util.collective as col
import torch
from ray.util.collective.collective import get_group_handle
from ray.util.collective.types import ReduceOp

from stateless_pg.integrations.ray import register_backend
from tests.integrations.ray.actors import calls_made, get, on_ranks
from tests.integrations.ray.harness import on_ray

INPUTS = np.array([[1.0, 8.0], [4.0, 2.0], [3.0, 5.0]])
REFERENCES = {"SUM": np.sum, "PRODUCT": np.prod, "MIN": np.min, "MAX": np.max}


def every_operation(actor, rank, make):
    register_backend()
    col.init_collective_group(3, rank, backend="stateless_pg")
    calls, found = calls_made(get_group_handle()._comm), {}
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
        actor.calls = calls_made(get_group_handle(name)._comm)

    sender, receiver = actors = cluster.pool[:2]
    group = ray.experimental.collective.create_collective_group(actors, "stateless_pg")
    on_ranks(actors, watch, group.name)
    tensor = sender.scaled.options(tensor_transport="stateless_pg").remote(2)
    assert get(receiver.listed.remote(tensor)) == [2.0, 4.0, 6.0, 8.0]
    assert on_ranks(actors, lambda actor, rank: actor.calls) == [["send"], ["recv"]]
    ray.experimental.collective.destroy_collective_group(group)
