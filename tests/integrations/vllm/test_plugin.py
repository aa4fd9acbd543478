"""The plug-in and its client, in a stand-in for vLLM."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from datetime import timedelta

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stateless_pg import (
    AbortedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousError,
    StatelessProcessGroup,
)
from stateless_pg.weights import Slice
from tests.docs.pages import ROOT
from tests.support import (
    DEADLINE,
    HOST,
    await_parent,
    caught,
    eventually,
    results,
    sharded,
    tell,
)
from tests.support.vllm_plugin_stand_in import PluginStandIn
from tests.support.vllm_stand_in import (
    FINISH,
    INIT,
    ONE,
    SERVER_INFO,
    SHUTDOWN,
    START,
    UPDATE,
    StandIn,
    client_of,
)
from tests.support.vllm_weights import awkward, through_one_buffer
from tests.weights.test_lending import put_on

PROMPTLY = DEADLINE / 6
MATRIX = torch.arange(24.0).view(6, 4)


def test_its_entry_point_imports_nothing_of_ours_and_never_raises():
    program = """if True:
        import sys, types, stateless_pg_vllm
        stateless_pg_vllm.register()  # with no vLLM
        factory = types.ModuleType("vllm.distributed.weight_transfer.factory")
        factory.WeightTransferEngineFactory = types.SimpleNamespace(register_engine=print)
        sys.modules[factory.__name__] = factory
        stateless_pg_vllm.register()
        print([name for name in ("stateless_pg", "torch") if name in sys.modules])
    """
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert printed == "stateless_pg stateless_pg.integrations.vllm._plugin StatelessEngine\n[]\n"


@pytest.mark.parametrize("version", ["0.32.0", "0.36.0"])
def test_every_kind_of_tensor_arrives_in_one_request(crowd, version):
    server = PluginStandIn(crowd, version=version)
    with client_of(server.url) as client:
        server.requests()
        assert client.push(awkward(True), version=3).tensors == len(awkward(True))
        requests = dict(server.requests())
        assert list(requests) == ["/pause?mode=keep", START, UPDATE, FINISH, "/resume"]
        assert requests[FINISH] == {"weight_version": "3"}
        server.assert_loaded(awkward(True))
        client.push(through_one_buffer(awkward(True, seed=5)))
    server.assert_loaded(awkward(True, seed=5))
    assert server.routes()[-1] == SHUTDOWN


def test_bad_weights_are_refused_before_the_server_hears_of_them(crowd):
    server = PluginStandIn(crowd, 1)
    with client_of(server.url) as client:
        server.requests()
        for weights, kind, text in [
            (iter([]), ValueError, "no weights"),
            (torch.nn.Linear(2, 2).parameters(), TypeError, "named_parameters"),
            ({"a._orig_mod.w": MATRIX}, ValueError, "wrapper's prefix"),
            (ONE | {"b._extra_state": {"scale": 2}}, TypeError, "extra state"),
        ]:
            with pytest.raises(kind, match=text):
                client.push(weights)
        with pytest.raises(ValueError, match="from 64 bytes"):
            client.push(ONE, bucket_bytes=32)
        assert server.routes() == []
        client.push(ONE)
        assert INIT not in server.routes()


def _cut_short(error):
    yield from awkward(True).items()
    raise error


def test_each_failure_gives_its_cause_and_the_next_push_succeeds(crowd):
    server = PluginStandIn(crowd)
    server.require(ONE)
    with client_of(server.url) as client:
        for source, kind, text in [
            (ONE | {"unknown": MATRIX}, AbortedError, "^push on the vLLM .*no such parameter"),
            ({"other": MATRIX}, AbortedError, "a parameter is missing"),
            ({"w": Slice(MATRIX, (7, 4), (0, 0))}, MismatchError, "no sender holds"),
            (_cut_short(ZeroDivisionError()), ZeroDivisionError, None),
            (_cut_short(PeerLostError("its own")), PeerLostError, "^its own$"),
        ]:
            server.requests()
            with pytest.raises(kind, match=text):
                client.push(source, version="bad")
            assert server.routes()[-1] == UPDATE
            client.push(ONE, partial=True)
            server.assert_loaded(ONE)


def _stall(url):
    def source():
        yield from awkward(True).items()
        tell()
        await_parent()

    client_of(url).push(source())


def test_a_new_trainer_follows_one_that_was_killed_in_mid_push(crowd):
    server = PluginStandIn(crowd)
    trainer = crowd.start(_stall, server.url)
    trainer.hear()
    trainer.kill()
    eventually(lambda: any(server.loaded()))  # the workers have given up by themselves
    with client_of(server.url) as client:
        client.push(ONE)
    server.assert_loaded(ONE)


def test_nobody_can_finish_a_failed_update(crowd):
    server = PluginStandIn(crowd, 1)
    with client_of(server.url) as client, pytest.raises(AbortedError):
        client.push({"unknown": MATRIX})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with caught(opener.open, server.url + FINISH, b"").error as answer:
        assert "push the weights again" in json.load(answer)["error"]["message"]


def _connect_and_wait(url):
    with client_of(url) as client:
        tell()
        await_parent()
        return [repr(caught(client.push, ONE).error) for _ in range(2)]


def test_a_replaced_client_is_told_and_does_not_touch_the_server(crowd):
    server = PluginStandIn(crowd)
    old = crowd.start(_connect_and_wait, server.url)
    old.hear()
    with client_of(server.url) as new:
        server.requests()
        old.resume()
        for error in old.result():
            assert error.startswith("AbortedError") and "another client has connected" in error
        assert server.routes() == []
        new.push(ONE)
    server.assert_loaded(ONE)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"host": "127.0.0.2", "bind_host": HOST}, r"trainer is at 127.0.0.2.*refused.*host="),
        ({"backend": "nccl"}, "backend is 'stateless_pg'"),
    ],
)
def test_wrong_settings_are_the_cause(crowd, options, text):
    server = PluginStandIn(crowd, 1)
    outcome = caught(client_of, server.url, **{"backend": "stateless_pg"} | options)
    assert outcome.seconds < PROMPTLY
    with pytest.raises(RendezvousError, match=text):
        raise outcome.error


def test_the_backend_can_be_named_for_a_server_that_will_not_say(crowd, port):
    server = PluginStandIn(crowd, 1, faults={SERVER_INFO: (404, "")})
    with client_of(server.url, backend="stateless_pg", port=port) as client:
        assert dict(server.requests())[INIT]["init_info"]["address"] == f"{HOST}:{port}"
        with pytest.raises(RendezvousError, match="token"):
            StatelessProcessGroup.join(f"{HOST}:{port}", "intruder", 1, timeout=DEADLINE)
        client.push(ONE)
    server.assert_loaded(ONE)


def _push_to(url, **options):
    with client_of(url, **options) as client:
        client.push(ONE)


@pytest.mark.parametrize(
    ("route", "fault", "kind"),
    [
        (INIT, "die", PeerLostError),
        (UPDATE, "die", PeerLostError),
        pytest.param(INIT, "hang", GroupTimeoutError, marks=pytest.mark.long),
        pytest.param(UPDATE, "hang", GroupTimeoutError, marks=pytest.mark.long),
    ],
)
def test_a_server_that_dies_or_freezes_is_the_cause(crowd, route, fault, kind):
    server = PluginStandIn(crowd, 1, faults={route: fault})
    outcome = caught(_push_to, server.url, timeout=1 if fault == "hang" else DEADLINE)
    assert isinstance(outcome.error, kind) and outcome.seconds < PROMPTLY


def _on_one_gpu():
    put_on("the GPU")
    return "cpu"


def _bytes_through_the_host(url):
    def counting(call):
        return lambda comm, tensor, peer: moved.append(tensor.nbytes) or call(comm, tensor, peer)

    moved = []
    _on_one_gpu()
    for name in ("send", "broadcast"):
        setattr(PyNcclCommunicator, name, counting(getattr(PyNcclCommunicator, name)))
    with client_of(url) as client:
        client.push(awkward(True), bucket_bytes=1 << 16)
    return sum(moved)


def test_on_one_gpu_the_weights_are_lent(crowd):
    server = PluginStandIn(crowd, 1, find_device=_on_one_gpu)
    assert crowd.start(_bytes_through_the_host, server.url).result() < 100
    server.assert_loaded(awkward(True))


def _fsdp_rank(rank, port, url):
    place = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=DEADLINE)}
    torch.distributed.init_process_group("gloo", init_method=f"tcp://{HOST}:{port}", **place)
    model, mesh = sharded.model(), init_device_mesh("cpu", (2,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    for _ in range(2):
        with client_of(url, group=torch.distributed.group.WORLD) as client:
            client.push(model, version=1)


@pytest.mark.long
def test_every_rank_of_an_fsdp2_trainer_pushes_its_shards(crowd, port):
    server = PluginStandIn(crowd)
    results(crowd.ranks(_fsdp_rank, 2, port, server.url))
    server.assert_loaded(sharded.model().state_dict())
    once = ["/get_world_size", SERVER_INFO, INIT, "/pause?mode=keep", START, UPDATE, FINISH]
    assert server.routes() == [*once, "/resume", SHUTDOWN] * 2


def _half(rank, name="w"):
    return {name: Slice(MATRIX.chunk(2)[rank], MATRIX.shape, (3 * rank, 0))}


def _two_ranks(crowd, port, url, act):
    def train(rank):
        group = StatelessProcessGroup.create(HOST, port, rank, 2, timeout=DEADLINE)
        with client_of(url, group=group) as client:
            error, began, ended = caught(act, client, rank)
            assert ended - began < PROMPTLY
            tell((type(error), str(error)))
            if await_parent():
                client.push(_half(rank), version=2)
                group.barrier()

    return crowd.ranks(train, 2)


@pytest.mark.parametrize(
    ("act", "faults", "kinds", "text"),
    [
        (lambda c, r: c.push({"w": 1} if r else _half(0)), {}, [AbortedError, TypeError], "'w'"),
        (lambda c, r: c.push(_half(r), version=r), {}, [MismatchError] * 2, "sends version"),
        (lambda c, r: c.push(_half(r, "unknown")), {}, [AbortedError] * 2, "no such parameter"),
        (lambda c, r: c.push(_half(r)), {START: "hang up"}, [PeerLostError] * 2, "went away"),
        (lambda c, r: c.push(_half(r)), {UPDATE: (500, "full")}, [AbortedError] * 2, "500.*full"),
        (lambda c, r: c.push(_half(r)), {"/resume": (500, "x")}, [AbortedError] * 2, "/resume"),
    ],
    ids=["source", "versions", "worker", "start", "update", "resume"],
)
def test_the_trainers_ranks_fail_together_and_push_again(crowd, port, act, faults, kinds, text):
    server = PluginStandIn(crowd, 1, faults=faults)
    ranks = _two_ranks(crowd, port, server.url, act)
    for rank, expected in zip(ranks, kinds, strict=True):
        kind, message = rank.hear()
        assert kind is expected and re.search(text, message), message
    for rank in ranks:
        rank.resume(True)
    results(ranks)
    server.assert_loaded({"w": MATRIX})


def test_a_trainers_rank_that_dies_is_named_and_a_new_trainer_follows(crowd, port):
    def act(client, rank):
        def source():
            yield from _half(rank).items()
            if rank:
                os.kill(os.getpid(), signal.SIGKILL)

        client.push(source())

    server = PluginStandIn(crowd)
    kind, message = _two_ranks(crowd, port, server.url, act)[0].hear()
    assert kind is PeerLostError and "rank 1" in message
    _push_to(server.url)
    server.assert_loaded(ONE)


@pytest.mark.long
def test_a_stock_server_is_refused_on_every_rank_of_a_sharded_trainer(crowd, port):
    def train(rank):
        group = StatelessProcessGroup.create(HOST, port, rank, 2, timeout=DEADLINE)
        with pytest.raises(RendezvousError, match=r"backend is 'nccl'.*stateless_pg"):
            client_of(server.url, group=group)
        group.barrier()

    server = StandIn(crowd, 1, config={"weight_transfer_config": {"backend": "nccl"}})
    results(crowd.ranks(train, 2))
