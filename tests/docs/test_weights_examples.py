"""The examples of weight sync run as printed."""

import os
from types import SimpleNamespace

import pytest
import torch

from stateless_pg import MismatchError, PeerLostError, PyNcclCommunicator
from stateless_pg.testing import run_ranks
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.docs.pages import block, run
from tests.support import caught, sharded
from tests.support.weights import assert_same


def linear(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(4, 4)


def test_a_trainer_and_both_kinds_of_worker(code=block("weights.md", "engine.load_weights")):
    def member(group):
        imports, *roles = code.split("\n\n")
        model, loaded = linear(group.rank), {}
        given = {"model": model, "step": 7, "engine": SimpleNamespace(load_weights=loaded.update)}
        comm = PyNcclCommunicator(group, "cpu")
        names = run(f"{imports}\n{roles[group.rank]}", comm=comm, **given)
        assert_same(loaded or model.state_dict(), linear(0).state_dict())
        return len(roles), (names.get("summary") or names["weights"].summary).version

    assert run_ranks(member, 3) == [(3, 7)] * 3


def test_a_worker_recovers_from_each_kind_of_failure(code=block("weights.md", "serve_with")):
    def broken():
        yield "weight", linear(5).weight
        raise OSError

    def train(comm):
        assert type(caught(send_weights, comm, linear(0), version=1).error) is PeerLostError
        comm = PyNcclCommunicator(comm.group.shrink(), "cpu")
        assert type(caught(send_weights, comm, broken(), version=2).error) is OSError
        comm = PyNcclCommunicator(comm.group.shrink(), "cpu")
        assert type(caught(send_weights, comm, {"odd": torch.ones(1)}).error) is MismatchError
        send_weights(comm, linear(0), version=3)

    def member(group):
        comm, model, served = PyNcclCommunicator(group, "cpu"), linear(group.rank), []
        if group.rank == 0:
            return train(comm)
        if group.rank == 2:
            os._exit(1)
        given = {"comm": comm, "model": model, "recv_weights_into": recv_weights_into}
        run(code, serve_with=lambda _, version: served.append(version), **given)
        assert_same(model.state_dict(), linear(0).state_dict())
        return served

    assert run_ranks(member, 3, may_die=[2]) == [None, [3], None]


def test_a_cast_leaves_biases_and_integers_exact(code=block("weights.md", "bfloat16")):
    def member(group):
        torch.manual_seed(0)
        model = torch.nn.Sequential(linear(0), torch.nn.BatchNorm1d(4))
        model.register_buffer("router_bias", torch.tensor([7.01]))
        model[1].num_batches_tracked += 1001
        comm = PyNcclCommunicator(group, "cpu")
        if group.rank == 0:
            run(code, model=model, comm=comm, send_weights=send_weights)
        else:
            wanted = model.state_dict() | {"0.weight": model[0].weight.bfloat16()}
            assert_same(dict(recv_weights(comm)), wanted)

    run_ranks(member, 2)


@pytest.mark.parametrize(
    "code",
    [block("weights.md", "cpu_offload"), block("weights.md", "full_tensor")],
    ids=["at once", "one at a time"],
)
def test_an_fsdp_model_with_buffers_arrives_though_a_receiver_dies_half_way(crowd, code):
    def trainer(model, comm, rank):
        given = {"model": model, "trainer_rank": rank, "device": "cpu"}
        run(code, comm=comm, send_weights=sharded.send_in_small_buckets, **given)

    _, _, received = sharded.lose_a_receiver(crowd, trainer)
    assert_same(received, sharded.model().state_dict())
