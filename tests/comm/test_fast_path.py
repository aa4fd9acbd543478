"""The extension module takes the usual calls, and ctypes alone gives the same results."""

import pytest
import torch

from stateless_pg import PyNcclCommunicator
from stateless_pg._comm import fast_path
from tests.support.conformance import CHECKS


@pytest.mark.ranks(2)
def test_the_usual_calls_need_no_planner(group):
    comm, rank = PyNcclCommunicator(group, "cpu"), group.rank
    comm._calls.submit = None
    one, two = torch.nn.Parameter(torch.tensor([rank + 1.0])), torch.zeros(2)
    comm.all_gather(two, one)
    assert two.tolist() == [1, 2]
    comm.reduce_scatter(one, two, "prod")
    assert one.item() == (1, 4)[rank]
    comm.reduce(None if rank else two[:1], one, 0)
    comm.broadcast(two, 0)
    assert two.tolist() == [5, 2]
    comm.recv(one, 0) if rank else comm.send(one, 1)
    assert comm.all_reduce(one, op=torch.distributed.ReduceOp.AVG).item() == 1


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:ComplexHalf support")
@pytest.mark.parametrize(
    ("lacking", "ranks"), [("trampoline", (0, 1)), ("trampoline", (1,)), ("dlpack", (0, 1))]
)
def test_ranks_without_a_shortcut_pass_every_check(group, lacking, ranks):
    if group.rank in ranks:
        setattr(fast_path, lacking, None)
    with PyNcclCommunicator(group, "cpu") as comm:
        assert (comm._fast_path is fast_path.decline) == (fast_path.trampoline is None)
        for check in CHECKS:
            check(comm)
