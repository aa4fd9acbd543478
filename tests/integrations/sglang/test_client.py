"""SGLang's `WeightClient`, against a stand-in for its server."""

import os
import socket
import sys

import pytest
import torch

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    PeerLostError,
    RendezvousError,
)
from stateless_pg.integrations import sglang
from stateless_pg.integrations.sglang import _client
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, tell
from tests.support.sglang_stand_in import (
    BEGIN,
    DESTROY,
    END,
    FLUSH,
    INIT,
    PAUSE,
    RESUME,
    UPDATE,
    VERSION,
    StandIn,
    client_of,
)
from tests.support.vllm_stand_in import ONE
from tests.support.vllm_weights import awkward, through_one_buffer

PROMPTLY = DEADLINE / 6
REFUSAL = 400, '{"success": false, "message": "out of memory\\u001b[0m"}'


@pytest.fixture(params=["gloo", "nccl"])
def backend(request, monkeypatch):
    """The host library stands in for NCCL."""
    if request.param == "nccl":
        monkeypatch.setitem(_client._LINKS, "cpu", _client._LINKS["cuda"])
    return request.param


def test_the_exports_are_pinned_and_sglang_is_not_imported():
    assert sglang.__all__ == ["WeightClient"]
    assert "sglang" not in sys.modules


def test_every_kind_of_tensor_arrives_bit_for_bit(crowd, backend):
    server, weights = StandIn(crowd), awkward(True)
    with client_of(server.url) as client:
        assert dict(server.requests())[INIT]["backend"] == backend
        summary = client.push(weights, version=3)
        server.assert_loaded(weights)
        client.push(through_one_buffer(awkward(True, seed=5)))
        server.assert_loaded(awkward(True, seed=5))
    nbytes = sum(tensor.nbytes for tensor in weights.values())
    assert (summary.version, summary.tensors, summary.bytes) == (3, len(weights), nbytes)
    assert not torch.distributed.is_initialized()


def test_a_push_is_framed_by_a_pause_and_ends_with_a_flush_and_its_version(crowd):
    server = StandIn(crowd, 1)
    with client_of(server.url) as client:
        name = dict(server.requests())[INIT]["group_name"]
        client.push(ONE, version=7)
    requests = dict(server.requests())
    assert list(requests) == [PAUSE, BEGIN, UPDATE, END, FLUSH, VERSION, RESUME, DESTROY]
    assert requests[PAUSE] == {"mode": "retract"} and requests[DESTROY] == {"group_name": name}
    assert requests[VERSION] == {"new_version": "7", "abort_all_requests": False}

    with client_of(server.url, pause=None) as client:
        with pytest.raises(ValueError, match="the server is not paused"):
            client.push(ONE)
        assert BEGIN not in server.routes()
        server.pause()
        client.push(ONE)
        assert server.routes() == ["/ready", BEGIN, UPDATE, END, FLUSH]


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("admin", {"api_key": "admin"}),
        ("admin", {"admin_api_key": "admin"}),
        ({"GET": "user", "POST": "admin"}, {"api_key": "user", "admin_api_key": "admin"}),
    ],
)
def test_each_route_gets_its_key(crowd, key, options):
    server = StandIn(crowd, 1, key=key)
    with client_of(f" {server.url}/v1/ ", **options) as client:
        client.push(ONE)
    server.assert_loaded(ONE)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"faults": {DESTROY: (403, "{}")}}, "403.*started with --admin-api-key"),
        ({"key": "other"}, "401.*as admin_api_key"),
        ({"faults": {INIT: REFUSAL}}, "400.*out of memory"),
        ({"info": {"tp_size": None}}, "not a router"),
        ({"info": {"pp_size": 2}}, "--pp-size 1"),
        ({"info": {"dp_size": 2}}, "a list of their URLs"),
    ],
)
def test_a_server_that_cannot_connect_is_the_cause(crowd, options, text):
    outcome = caught(client_of, StandIn(crowd, 1, **options).url)
    assert outcome.seconds < PROMPTLY
    with pytest.raises(RendezvousError, match=text):
        raise outcome.error


@pytest.mark.parametrize(
    ("route", "fault", "kind", "text"),
    [
        (UPDATE, REFUSAL, AbortedError, r"400 Bad Request: out of memory\\x1b"),
        (UPDATE, "hang up", PeerLostError, f"went away during POST {UPDATE}"),
        (END, REFUSAL, AbortedError, f"POST {END} with 400"),
        (FLUSH, (400, "Requests are running.\n"), AbortedError, "Requests are running"),
    ],
)
def test_a_failed_push_sets_no_version_and_the_next_succeeds(crowd, route, fault, kind, text):
    server = StandIn(crowd, 1, faults={route: fault})
    with client_of(server.url) as client:
        name = dict(server.requests())[INIT]["group_name"]
        outcome = caught(client.push, awkward(True), version=1)
        assert outcome.seconds < PROMPTLY
        with pytest.raises(kind, match=text):
            raise outcome.error
        assert server.routes()[-1] == route
        server.loaded()
        client.push(ONE)
        assert (DESTROY, {"group_name": name}) in server.requests()
    server.assert_loaded(ONE)


@pytest.mark.long
def test_a_peft_model_is_refused_as_the_server_would_skip_all_its_names(crowd):
    server, model = StandIn(crowd, 1), torch.nn.Module()
    model.base_model = torch.nn.ModuleDict({"model": torch.nn.Linear(2, 2)})
    with client_of(server.url) as client:
        server.requests()
        for source in (model, model.state_dict(), model.named_parameters()):
            with pytest.raises(ValueError, match="merge the adapter"):
                client.push(source)
        assert server.routes() == []


@pytest.mark.long
def test_a_server_that_dies_is_the_cause_and_its_replacement_gets_the_next_push(crowd, backend):
    server = StandIn(crowd, faults={UPDATE: "die"})
    with client_of(server.url) as client:
        outcome = caught(client.push, ONE)
        assert isinstance(outcome.error, PeerLostError) and outcome.seconds < PROMPTLY
        server.process.process.join()
        replacement = StandIn(crowd, 3, port=server.port)
        client.push(ONE)
    replacement.assert_loaded(ONE)


def test_a_second_client_replaces_an_abandoned_update_and_does_not_disturb_the_first(crowd):
    def source():
        yield from awkward(True).items()
        raise ZeroDivisionError

    server = StandIn(crowd, 1)
    with client_of(server.url) as first:
        with pytest.raises(ZeroDivisionError):
            first.push(source())
        with client_of(server.url) as second:
            server.loaded()
            second.push(ONE)
        server.assert_loaded(ONE)
        server.requests()
        first.push(awkward(True))
        assert INIT not in server.routes()
    server.assert_loaded(awkward(True))


@pytest.mark.long
@pytest.mark.parametrize("route", [INIT, UPDATE])
def test_a_frozen_server_times_out(crowd, backend, route):
    server = StandIn(crowd, 1, faults={route: "hang"})
    outcome = caught(_push_to, server.url, timeout=1)
    assert isinstance(outcome.error, GroupTimeoutError) and outcome.seconds < PROMPTLY
    eventually(lambda: route in server.routes())


def _push_to(url, **options):
    with client_of(url, **options) as client:
        client.push(ONE)


def _fork_and_report(url):
    def sockets():
        links = []
        for name in os.listdir("/proc/self/fd"):
            if os.path.exists(path := f"/proc/self/fd/{name}"):
                links.append(os.readlink(path))
        return {link for link in links if link.startswith("socket:")}

    def listening_or_to_a_worker():
        with open("/proc/net/tcp") as table:
            rows = [line.split() for line in list(table)[1:]]
        new = sockets() - before
        own = [row for row in rows if f"socket:[{row[9]}]" in new]
        return [row for row in own if not row[2].endswith(f":{store_port:04X}")]

    before = sockets()
    with client_of(url) as client:
        tell()
        store_port = await_parent()
        assert len(listening_or_to_a_worker()) >= 3
        if (pid := os.fork()) == 0:
            closed = isinstance(caught(client.push, ONE).error, ClosedError)
            client.close()
            os._exit(len(listening_or_to_a_worker()) if closed else 99)
        assert os.waitpid(pid, 0)[1] == 0
        client.push(ONE)


@pytest.mark.long
def test_a_forked_child_holds_no_connection_that_would_hide_the_trainers_death(crowd):
    server = StandIn(crowd, 1)
    trainer = crowd.start(_fork_and_report, server.url)
    trainer.hear()
    trainer.resume(dict(server.requests())[INIT]["master_port"])
    trainer.result()
    server.assert_loaded(ONE)


def test_the_stores_address_can_be_chosen_and_it_closes_with_the_client(crowd, port):
    server = StandIn(crowd, 1)
    with client_of(server.url, host="localhost", port=port, bind_host=HOST) as client:
        info = dict(server.requests())[INIT]
        assert (info["master_address"], info["master_port"]) == ("localhost", port)
        client.push(ONE)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, port))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"pause": "wait"}, "cannot wait"),
        ({"pause": "in_place"}, "stale cache"),
        ({"admin_api_key": "s3cret\r\n"}, "admin_api_key must be printable"),
    ],
)
def test_bad_arguments_are_refused(port, options, text):
    with pytest.raises(ValueError, match=text) as raised:
        client_of(f"{HOST}:{port}", timeout=0, **options)
    assert "s3cret" not in str(raised.value)
