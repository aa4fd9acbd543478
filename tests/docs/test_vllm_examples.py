"""The examples of the vLLM page run as printed, against stand-ins for vLLM's ranks."""

import pytest
import torch

from stateless_pg import get_unique_id
from tests.docs.pages import block, run
from tests.support import HOST, results
from tests.support.vllm_stand_in import FINISH, StandIn, read_id, stock_rank
from tests.support.vllm_weights import fingerprints


def test_pushing_weights(crowd, code=block("vllm.md", "client.push")):
    def train(model):
        torch.nn.init.normal_(model.weight)
        trained.extend(fingerprints(model.state_dict().items()))

    server, trained = StandIn(crowd), []
    code = code.replace("http://rollout-0:8000", server.url).replace("cuda:0", "cpu")
    run(code, model=torch.nn.Linear(3, 2), train=train, steps=2)
    assert server.loaded() == [trained] * 2
    versions = [body["weight_version"] for route, body in server.requests() if route == FINISH]
    assert versions == ["0", "1"]


@pytest.mark.parametrize(
    "code",
    [block("vllm.md", "connect(host"), block("vllm.md", "connect(unique_id")],
    ids=["store", "id"],
)
def test_joining_its_ranks(crowd, port, code):
    def member(rank):
        if rank:
            comm = stock_rank(unique_id if "unique_id" in code else read_id(HOST, port, 2), 1, 2)
        else:
            place = {"host": HOST, "port": port, "unique_id": unique_id}
            comm = run(code, rank=0, world_size=2, device="cpu", **place)["comm"]
        return comm.all_reduce(torch.tensor([10**rank])).item()

    unique_id = bytes(get_unique_id("cpu"))
    assert results(crowd.ranks(member, 2)) == [11, 11]
