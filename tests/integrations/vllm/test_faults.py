"""`WeightClient` when the server, the source or the trainer fails."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    NcclError,
    PeerLostError,
    RendezvousError,
)
from stateless_pg.integrations.vllm import WeightClient
from tests.support import DEADLINE, HOST, caught, eventually, holdings, tell
from tests.support.namespaces import Network
from tests.support.vllm_stand_in import (
    FINISH,
    INIT,
    ONE,
    SHUTDOWN,
    START,
    UPDATE,
    StandIn,
    assert_holds_no_more_than,
    client_of,
)
from tests.support.vllm_weights import awkward
from tests.support.weights import Opaque, layers, lazily

#: Far below the client's timeout, so the cause and not the clock ended the wait.
PROMPTLY = DEADLINE / 6
OUT_OF_MEMORY = 500, '{"error": {"message": "CUDA out of memory\\u001b[0m"}}'
UNCONFIGURED = 500, '{"error": {"message": "Please set weight_transfer_config"}}'
RPC = "/collective_rpc"
CUT_SHORT = b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{}"


@pytest.mark.parametrize(
    ("route", "fault", "kind", "text"),
    [
        ("/get_world_size", (404, "{}"), RendezvousError, "404.*VLLM_SERVER_DEV_MODE=1"),
        ("/get_world_size", (401, "no"), RendezvousError, "401 Unauthorized: no; .*api_key"),
        ("/get_world_size", (200, "<html>"), RendezvousError, "<html>; give the URL of the vLLM"),
        ("/get_world_size", (200, "{}"), RendezvousError, "None as its world size"),
        ("/get_world_size", b"SSH-2.0\r\n", RendezvousError, "scheme and port"),
        (INIT, UNCONFIGURED, RendezvousError, "500.*--weight-transfer-config"),
        (INIT, "die", PeerLostError, f"went away during POST {INIT}"),
    ],
)
def test_a_server_that_cannot_connect_is_the_cause(crowd, route, fault, kind, text):
    server = StandIn(crowd, 1, faults={route: fault})
    outcome = caught(client_of, server.url, rendezvous="store")
    assert outcome.seconds < PROMPTLY
    with pytest.raises(kind, match=text):
        raise outcome.error


@pytest.mark.parametrize(
    ("route", "fault", "kind", "text"),
    [
        (START, OUT_OF_MEMORY, AbortedError, "500 Internal Server Error: CUDA out of memory"),
        (UPDATE, OUT_OF_MEMORY, AbortedError, r"POST /update_weights with 500.*memory\\x1b"),
        (UPDATE, "hang up", PeerLostError, "went away during POST /update_weights"),
        (FINISH, OUT_OF_MEMORY, AbortedError, "POST /finish_weight_update with 500"),
        (FINISH, CUT_SHORT, PeerLostError, "IncompleteRead"),
    ],
)
def test_a_failed_push_gives_its_cause_and_the_next_succeeds(crowd, route, fault, kind, text):
    server = StandIn(crowd, faults={route: fault})
    with client_of(server.url) as client:
        outcome = caught(client.push, awkward(True))
        assert outcome.seconds < PROMPTLY
        with pytest.raises(kind, match=text):
            raise outcome.error
        assert server.routes()[-1] == route  # nothing was finished or resumed after it
        server.loaded()
        client.push(ONE)
        assert server.routes()[-1] == "/resume"
    server.assert_loaded(ONE)


def test_a_worker_that_refuses_the_last_tensor_fails_the_push(crowd):
    server = StandIn(crowd)
    with client_of(server.url) as client, pytest.raises(AbortedError) as raised:
        client.push(ONE | {"unknown": torch.ones(1)})
    assert raised.value.reason == "the model has no such parameter"
    assert FINISH not in server.routes()


def test_layers_that_a_workers_error_left_half_loaded_are_finished_before_the_next_push(crowd):
    server = StandIn(crowd, 1)
    with client_of(server.url) as client:
        with pytest.raises(AbortedError):
            client.push({"unknown": torch.ones(1)})
        for expected in ([START, FINISH, START, UPDATE], ["/pause?mode=keep", START, UPDATE]):
            client.push(ONE)
            assert server.routes()[-2 - len(expected) : -2] == expected


def test_a_server_that_died_is_the_cause_and_its_replacement_gets_the_next_push(crowd):
    server = StandIn(crowd, faults={UPDATE: "die"})
    with client_of(server.url) as client:
        outcome = caught(client.push, ONE)
        assert isinstance(outcome.error, PeerLostError) and outcome.seconds < PROMPTLY
        assert "went away during POST /update_weights" in str(outcome.error)
        server.process.process.join()
        replacement = StandIn(crowd, 3, "0.33.0", port=server.port)
        client.push(awkward(True))
    replacement.assert_loaded(awkward(True))


def test_a_source_that_raises_leaves_the_update_unfinished_and_the_client_connected(crowd):
    def source():
        yield from awkward(True).items()
        raise PeerLostError("of the trainer's own group")

    server = StandIn(crowd)
    with client_of(server.url) as client:
        with pytest.raises(PeerLostError, match=r"^of the trainer's own group$"):
            client.push(source(), version=1)
        assert server.routes()[-1] == UPDATE
        server.loaded()
        client.push(ONE, version=2)
        requests = server.requests()
    assert requests[:3] == [("/pause?mode=keep", None), (FINISH, None), (START, None)]
    server.assert_loaded(ONE)


@pytest.mark.parametrize("who", ["same", "new"])
def test_an_abandoned_update_is_replaced_though_the_server_finds_it_incomplete(crowd, who):
    def source():
        yield "large", torch.ones(1000)
        raise ZeroDivisionError

    server = StandIn(crowd, 1)
    server.require(ONE)
    client = client_of(server.url)
    with pytest.raises(ZeroDivisionError):
        client.push(source())
    if who == "new":
        client.close()
        client = client_of(server.url)
    server.loaded()
    with client:
        client.push(ONE)
    server.assert_loaded(ONE)


@pytest.mark.parametrize("form", [iter, lambda pairs: (each for each in pairs), Opaque])
def test_the_rest_of_an_iterator_does_not_pass_for_all_the_weights(crowd, form):
    server, weights = StandIn(crowd, 1, faults={UPDATE: OUT_OF_MEMORY}), awkward(True)
    pairs = form(weights.items())
    with client_of(server.url) as client:
        with pytest.raises(AbortedError):
            client.push(pairs)
        with pytest.raises(ValueError, match="used part of this iterator"):
            client.push(pairs)
        assert FINISH not in server.routes()
        client.push(form(weights.items()))
    server.assert_loaded(weights)


def test_a_new_client_refuses_what_a_failed_push_left_and_takes_a_part_on_purpose(crowd):
    server, weights = StandIn(crowd, 1, faults={UPDATE: OUT_OF_MEMORY}), layers()
    pairs = lazily(weights)
    with client_of(server.url) as client, pytest.raises(AbortedError):
        client.push((name, tensor.double()) for name, tensor in pairs)
    with client_of(server.url) as client:
        with pytest.raises(ValueError, match="used part of this iterator"):
            client.push((name, tensor.double()) for name, tensor in pairs)
        with pytest.raises(ValueError, match=r"lack 'w0'.*a failed push drew"):
            client.push(Opaque(pairs), version=2)
        assert "/resume" not in server.routes()
        client.push(Opaque(weights.items()))
        server.loaded()
        client.push(lazily(layers(2)), partial=True)
    server.assert_loaded(layers(2))


def test_an_error_that_stale_replies_delay_is_heard_before_the_server_resumes(crowd):
    server = StandIn(crowd, faults={UPDATE: OUT_OF_MEMORY})
    with client_of(server.url) as client:
        with pytest.raises(AbortedError):
            client.push(ONE)
        server.requests()
        server.fail({RPC: OUT_OF_MEMORY})  # the second worker's answer to the call before
        with pytest.raises(AbortedError, match="out of memory"):
            client.push(ONE, version=2)
        assert server.routes()[-2:] == [UPDATE, RPC]
        client.push(ONE)
        calls = [RPC] * 4  # those two errors, and two refusals to start over an open update
        assert server.routes()[-11:] == [UPDATE, *calls, FINISH, *calls, "/resume"]
        server.fail({RPC: (404, "{}")})
        client.push(ONE)
        assert server.routes()[-1] == "/resume"


def test_a_host_that_vanishes_is_lost_within_the_keepalive(crowd, monkeypatch):
    keepalive = 5
    monkeypatch.setenv("STATELESS_PG_KEEPALIVE", str(keepalive))
    with Network(2) as (near, far):
        server = StandIn(crowd, 1, faults={INIT: "hang"}, machine=far)
        trainer = crowd.start(near.run, caught, client_of, server.url)
        eventually(lambda: INIT in server.routes())
        cut = time.monotonic()
        far.unplug()
        outcome = trainer.result()
    assert isinstance(outcome.error, PeerLostError) and outcome.ended - cut < keepalive


def _push_to(url, **options):
    with client_of(url, **options) as client:
        client.push(ONE)


@pytest.mark.parametrize("route", ["/get_world_size", INIT, UPDATE])
def test_a_frozen_server_times_out(crowd, route):
    server = StandIn(crowd, 1, faults={route: "hang"})
    # Long enough that only the frozen step can be the one to run out.
    outcome = caught(_push_to, server.url, timeout=0.2 if route == "/get_world_size" else 1)
    assert isinstance(outcome.error, GroupTimeoutError) and outcome.seconds < PROMPTLY
    eventually(lambda: route in server.routes())


def test_a_server_that_never_listens_times_out(port):
    with pytest.raises(GroupTimeoutError, match=r"waiting for the server.*refused"):
        client_of(f"{HOST}:{port}", timeout=0.1)


def test_a_missing_library_or_gpu_is_found_before_the_workers_wait(crowd, tmp_path):
    server = StandIn(crowd, 1)
    with pytest.raises(NcclError):
        WeightClient(server.url, "cpu", tmp_path / "absent.so")
    with pytest.raises(NcclError):
        WeightClient(server.url, "cuda:99")
    assert server.routes() == []


def _interrupted(url, healthy_url):
    _push_to(healthy_url, rendezvous="store")  # torch keeps a few descriptors from first use
    before = holdings()
    tell()
    outcome = caught(_push_to, url, rendezvous="store")
    assert_holds_no_more_than(before)
    return type(outcome.error), outcome.ended


@pytest.mark.parametrize("route", [INIT, UPDATE, FINISH])
def test_ctrl_c_ends_any_wait_and_leaves_nothing(crowd, route):
    server = StandIn(crowd, 1, faults={route: "hang"})
    trainer = crowd.start(_interrupted, server.url, StandIn(crowd, 1).url)
    trainer.hear()
    eventually(lambda: route in server.routes())
    sent = trainer.signal(signal.SIGINT)
    kind, ended = trainer.result()
    assert kind is KeyboardInterrupt and ended - sent < PROMPTLY


@pytest.mark.parametrize("route", [UPDATE, FINISH])
def test_close_ends_another_threads_push(crowd, route):
    server = StandIn(crowd, 1, faults={route: "hang"})
    client = client_of(server.url)
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(client.push, ONE)
        eventually(lambda: route in server.routes())
        client.close()
        assert isinstance(pushing.exception(PROMPTLY), ClosedError)


def test_close_survives_a_server_that_has_gone(crowd, caplog):
    server = StandIn(crowd, 1, faults={SHUTDOWN: "die"})
    client_of(server.url).close()
    assert "may still hold its communicator" in caplog.text
