"""The examples of weight sync run as printed."""

from types import SimpleNamespace

import torch

from stateless_pg import PyNcclCommunicator
from stateless_pg.testing import run_ranks
from stateless_pg.weights import recv_weights, send_weights
from tests.docs.pages import block, run
from tests.weights.support import assert_same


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


def test_a_sharded_model(code=block("weights.md", "full_tensor")):
    """Ranks 0 and 1 each hold half of every weight, and rank 2 is the worker."""

    def member(group):
        whole = linear(0).state_dict()
        trainers = group.split(group.rank < 2)
        sync = group.split(group.rank == 1)
        comm = None if group.rank == 1 else PyNcclCommunicator(sync, "cpu")
        if group.rank == 2:
            return assert_same(dict(recv_weights(comm)), linear(0).bfloat16().state_dict())

        def shard(tensor):
            own = tensor.chunk(2)[trainers.rank]
            return SimpleNamespace(full_tensor=lambda: torch.cat(trainers.all_gather_obj(own)))

        model = SimpleNamespace(state_dict=lambda: {n: shard(t) for n, t in whole.items()})
        run(code, model=model, comm=comm, trainer_rank=trainers.rank, send_weights=send_weights)

    run_ranks(member, 3)
