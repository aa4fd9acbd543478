"""Our trainer's side against SGLang's own server code. Run by `make test-peers`."""

import contextlib

import pytest
import torch

from stateless_pg import AbortedError, PeerLostError, RendezvousError
from tests.peers.sglang_server import VERSIONS, SglangServer
from tests.support import await_parent, tell
from tests.support.sglang_stand_in import client_of
from tests.support.vllm_weights import awkward, through_one_buffer

pytestmark = pytest.mark.parametrize("version", VERSIONS)
ONE = {"w": torch.arange(5.0)}


def test_the_workers_of_two_servers_receive_our_weights_bit_for_bit(crowd, version):
    servers = [SglangServer(crowd, version, workers) for workers in (2, 1)]
    for bucket_bytes in (1 << 10, 1 << 20):
        with client_of([server.url for server in servers], api_key="admin") as client:
            for seed, form in enumerate((dict, through_one_buffer)):
                client.push(form(awkward(True, seed)), bucket_bytes=bucket_bytes, version=seed)
                for server in servers:
                    server.assert_loaded(awkward(True, seed))
    assert [server.get("/state") for server in servers] == [[False, "1", 4]] * 2


def test_it_takes_both_keys_and_only_the_later_release_insists_on_one(crowd, version):
    server = SglangServer(crowd, version, api_key="user")
    with pytest.raises(RendezvousError, match=r"401.*admin_api_key"):
        client_of(server.url, api_key="user")
    with client_of(server.url, api_key="user", admin_api_key="admin") as client:
        client.push(ONE)
    server.assert_loaded(ONE)
    refusal = pytest.raises(RendezvousError, match=r"403.*started with --admin-api-key")
    with contextlib.nullcontext() if version == "0.5.23" else refusal:
        client_of(SglangServer(crowd, version, admin_api_key=None).url).close()


def test_a_workers_error_is_the_cause_and_the_next_push_succeeds(crowd, version):
    server = SglangServer(crowd, version, 2)
    with client_of(server.url, api_key="admin") as client:
        with pytest.raises(AbortedError, match=r"400.*no parameter named 'unknown'"):
            client.push({"unknown": torch.ones(1)}, version="bad")
        assert server.get("/state") == [True, None, 0]
        client.push(ONE)
    server.assert_loaded(ONE)


def test_a_push_that_is_not_to_pause_is_refused_by_a_running_server(crowd, version):
    client = client_of(SglangServer(crowd, version).url, api_key="admin", pause=None)
    with client, pytest.raises(ValueError, match="not paused"):
        client.push(ONE)


def _stall_in_an_update(url):
    def source():
        yield from awkward(True).items()
        tell()
        await_parent()

    client_of(url, api_key="admin").push(source())


def test_a_new_trainer_takes_over_from_one_that_was_killed_in_an_update(crowd, version):
    server = SglangServer(crowd, version, 2)
    trainer = crowd.start(_stall_in_an_update, server.url)
    trainer.hear()
    trainer.kill()
    with client_of(server.url, api_key="admin") as client:
        assert all(server.get("/report"))
        client.push(ONE)
    server.assert_loaded(ONE)


def test_a_front_end_that_dies_is_the_cause(crowd, version):
    server = SglangServer(crowd, version)
    with client_of(server.url, api_key="admin") as client:
        server.front.kill()
        server.front.process.join()
        with pytest.raises(PeerLostError, match="went away"):
            client.push(ONE)
