"""The examples for vLLM and SGLang run as printed, against stand-ins."""

import functools
import re

import pytest
import torch

from stateless_pg import get_unique_id
from stateless_pg.integrations.vllm import WeightClient
from stateless_pg.weights import Slice
from tests.docs.pages import block, run
from tests.support import HOST, results, sglang_stand_in
from tests.support.vllm_plugin_stand_in import PluginStandIn
from tests.support.vllm_stand_in import FINISH, StandIn, read_id, stock_rank
from tests.support.vllm_weights import fingerprints

SGLANG = functools.partial(sglang_stand_in.StandIn, key="s3cret")


@pytest.mark.parametrize(
    ("code", "make", "route", "field"),
    [
        (block("vllm.md", "train(model)"), StandIn, FINISH, "weight_version"),
        (block("vllm.md", "train(model)"), PluginStandIn, FINISH, "weight_version"),
        (block("README.md", "client.push"), PluginStandIn, FINISH, "weight_version"),
        (block("sglang.md", "client.push"), SGLANG, sglang_stand_in.VERSION, "new_version"),
    ],
    ids=["stock", "plugin", "readme", "sglang"],
)
def test_pushing_weights(crowd, code, make, route, field):
    def train(model):
        torch.nn.init.normal_(model.weight)
        trained.append(fingerprints(model.state_dict().items()))

    servers, trained = {url: make(crowd) for url in re.findall(r"http://[\w:-]+", code)}, []
    for url, server in servers.items():
        code = code.replace(url, server.url).replace("cuda:0", "cpu")
    run(code, model=torch.nn.Linear(3, 2), train=train, steps=2, key="s3cret")
    for server in servers.values():
        assert (
            server.loaded()
            == [trained[1] if make is PluginStandIn else trained[0] + trained[1]] * 2
        )
        assert [body[field] for each, body in server.requests() if each == route] == ["0", "1"]


def test_a_sharded_trainer(crowd, port, code=block("vllm.md", "group=")):
    def train(rank):
        place = {"init_method": f"tcp://{HOST}:{port}", "rank": rank, "world_size": 2}
        torch.distributed.init_process_group("gloo", **place)
        model = {"w": Slice(whole[rank : rank + 1], whole.shape, (rank, 0))}
        run(code, WeightClient=WeightClient, urls=[server.url], device="cpu", model=model, step=1)

    server, whole = PluginStandIn(crowd), torch.arange(6.0).view(2, 3)
    results(crowd.ranks(train, 2))
    server.assert_loaded({"w": whole})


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
