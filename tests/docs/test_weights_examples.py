"""The examples of weight sync run as printed."""

import os
from types import SimpleNamespace

import torch

from stateless_pg import MismatchError, PeerLostError, PyNcclCommunicator
from stateless_pg.testing import run_ranks
from stateless_pg.weights import recv_weights_into, send_weights
from tests.docs.pages import block, run
from tests.support import caught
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


def test_a_fused_target(code=block("weights.md", "qkv.split")):
    def member(group):
        torch.manual_seed(0)
        sent = {f"{part}_proj.weight": torch.randn(4 if part == "q" else 1, 3) for part in "qkv"}
        comm, qkv = PyNcclCommunicator(group, "cpu"), torch.zeros(4, 3, dtype=torch.bfloat16)
        if group.rank == 0:
            return send_weights(comm, sent).bytes
        sizes = {"q_rows": 2, "kv_rows": 1, "hidden": 3, "tp_size": 2, "tp_rank": group.rank - 1}
        run(code, comm=comm, qkv=qkv, recv_weights_into=recv_weights_into, **sizes)
        q, k, v = sent.values()
        return torch.equal(qkv, torch.cat([q.chunk(2)[group.rank - 1], k, v]).bfloat16())

    assert run_ranks(member, 3) == [48, True, True]
