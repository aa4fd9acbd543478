"""One client for several servers, against stand-ins."""

import json
import os
import subprocess
import sys

import pytest
import torch

from stateless_pg import AbortedError, GroupTimeoutError, PeerLostError, RendezvousError
from tests.support import DEADLINE, HOST, caught, eventually, sglang_stand_in
from tests.support.vllm_plugin_stand_in import PluginStandIn
from tests.support.vllm_stand_in import INIT, ONE, UPDATE, StandIn, behind_a_balancer, client_of
from tests.support.vllm_weights import awkward

PROMPTLY = DEADLINE / 6
ENGINES = {
    "vllm": (StandIn, client_of, UPDATE),
    "plugin": (PluginStandIn, client_of, UPDATE),
    "sglang": (sglang_stand_in.StandIn, sglang_stand_in.client_of, sglang_stand_in.UPDATE),
}
each_engine = pytest.mark.parametrize(("make", "connect", "update"), ENGINES.values(), ids=ENGINES)


def urls(servers):
    return [server.url for server in servers]


@each_engine
def test_a_source_is_read_and_sent_once_for_all_the_servers(crowd, make, connect, update):
    servers, weights = [make(crowd, 2), make(crowd, 1)], awkward(True)
    with connect(tuple(urls(servers))) as client:
        summary = client.push(iter(weights.items()))
    assert summary.bytes == sum(tensor.nbytes for tensor in weights.values())
    for server in servers:
        server.assert_loaded(weights)


@each_engine
@pytest.mark.parametrize(
    ("fault", "kind"),
    [("die", PeerLostError), pytest.param((500, "full"), AbortedError, marks=pytest.mark.long)],
)
def test_a_failure_names_its_url_and_no_server_resumes(crowd, make, connect, update, fault, kind):
    healthy, failing = make(crowd, 1), make(crowd, 1, faults={update: fault})
    with connect([healthy.url, failing.url]) as client:
        error, began, ended = caught(client.push, {"w": torch.ones(1 << 20)})
        assert isinstance(error, kind) and ended - began < PROMPTLY
        assert failing.url in str(error) and healthy.url not in str(error)
        assert healthy.routes()[-1] == update
        if fault == "die":
            failing.process.process.join()
            failing = make(crowd, 1, port=failing.port)
        healthy.loaded()
        client.push(ONE)
    healthy.assert_loaded(ONE)
    failing.assert_loaded(ONE)


@pytest.mark.long
@each_engine
def test_a_frozen_server_is_named(crowd, make, connect, update):
    healthy, frozen = make(crowd, 1), make(crowd, 1, faults={update: "hang"})
    with connect([healthy.url, frozen.url], timeout=1) as client:
        assert frozen.url in str(caught(client.push, ONE).error)


@each_engine
@pytest.mark.long
def test_no_server_is_asked_to_join_until_all_listen(crowd, port, make, connect, update):
    server = make(crowd, 1)
    with pytest.raises(GroupTimeoutError, match=f"at http://{HOST}:{port}, .*refused"):
        connect([server.url, f"{HOST}:{port}"], timeout=0.2)
    assert server.routes() == []


@each_engine
@pytest.mark.long
def test_a_server_that_is_listed_under_two_names_is_not_asked_to_join(crowd, make, connect, update):
    server = make(crowd, 1)
    with pytest.raises(RendezvousError, match="are the same server"):
        connect([server.url, f"localhost:{server.port}"], timeout=PROMPTLY)
    assert len(set(server.routes())) == 1


@pytest.mark.long
def test_workers_that_waited_for_a_server_that_died_need_no_restart(crowd):
    healthy, failing = PluginStandIn(crowd, 2), PluginStandIn(crowd, 1, faults={INIT: "hang"})
    trainer = crowd.start(caught, client_of, [healthy.url, failing.url])
    eventually(lambda: INIT in failing.routes())
    (info,) = eventually(lambda: [b["init_info"] for r, b in healthy.requests() if r == INIT])
    status = [sys.executable, "-m", "stateless_pg", "status", "--json", info["address"]]
    variables = os.environ | {"STATELESS_PG_TOKEN": info["token"]}

    def missing():
        groups = json.loads(subprocess.check_output(status, env=variables))["groups"]
        return [group["missing"] for group in groups]

    eventually(lambda: missing() == [[3]], DEADLINE)
    failing.process.kill()
    assert failing.url in str(trainer.result().error)
    with client_of(healthy.url) as client:
        client.push(ONE)
    healthy.assert_loaded(ONE)


def test_servers_of_two_releases_get_a_layout_that_both_read(crowd):
    servers = [StandIn(crowd, 1, "0.36.0"), StandIn(crowd, 1, "0.33.0")]
    weights = {name: each for name, each in awkward(True).items() if each.numel()}
    with client_of(urls(servers)) as client:
        client.push(weights)
    for server in servers:
        server.assert_loaded(weights)


@pytest.mark.parametrize("make", [StandIn, PluginStandIn])
def test_replicas_behind_a_load_balancer_are_reached_by_their_urls_in_any_order(crowd, make):
    late = make(crowd, 2, config=behind_a_balancer(2, 1, of=3))
    early = make(crowd, 4, config=behind_a_balancer(0, 2, of=3, kind="hybrid"))
    servers = [late, make(crowd, 1), early]
    for some, missing in ((servers[:2], "0, 1"), ([early], "2")):
        with pytest.raises(RendezvousError, match=f"no URL reaches replica {missing};"):
            client_of(urls(some))
    assert INIT not in late.routes() + early.routes()
    with client_of(urls(servers)) as client:
        client.push(ONE)
    for server in servers:
        server.assert_loaded(ONE)


def test_servers_with_different_backends_are_refused(crowd):
    stock, ours = StandIn(crowd, 1), PluginStandIn(crowd, 1)
    with pytest.raises(RendezvousError, match=f"{stock.url} has 'nccl', {ours.url} has 'stateless"):
        client_of([stock.url, ours.url])
    other = StandIn(crowd, 1, config={"weight_transfer_config": {"backend": "ipc"}})
    with pytest.raises(RendezvousError, match=f"at {other.url}, .*backend is 'ipc'"):
        client_of([stock.url, other.url])
