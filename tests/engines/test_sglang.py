"""Stock SGLang servers, on the CPU and over Gloo."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stateless_pg import AbortedError, RendezvousError
from stateless_pg.integrations.sglang import WeightClient
from tests.engines.servers import SECONDS, SMOLLM, START_SECONDS, Sglang, true_weights
from tests.engines.trainers import garble_and_restore, kill_one_in_mid_push
from tests.support import eventually

pytestmark = pytest.mark.timeout(2 * START_SECONDS)
client_of = functools.partial(WeightClient, device="cpu", api_key="s3cret", timeout=SECONDS)


@pytest.fixture(scope="module")
def servers():
    options = SMOLLM, "--admin-api-key", "s3cret"
    with Sglang(*options) as one, Sglang(*options) as two:
        yield one.wait(), two.wait()


def test_random_weights_garble_two_servers_and_the_true_ones_restore_them(servers):
    with client_of([server.url for server in servers]) as client:
        assert garble_and_restore(client, servers, SMOLLM).startswith(" Paris")


def test_a_new_trainer_follows_one_that_was_killed_in_mid_push(crowd, servers):
    server = servers[0]
    before = server.generate()
    kill_one_in_mid_push(crowd, functools.partial(client_of, server.url), SMOLLM, "k_proj")
    assert server.version() != "lost"
    with client_of(server.url) as client:
        client.push(true_weights(SMOLLM))
    assert server.generate() == before


def test_a_wrong_shape_is_the_cause_and_the_next_push_succeeds(servers):
    server = servers[0]
    before = server.generate()
    with client_of(server.url, pause="abort") as client:
        with pytest.raises(AbortedError, match=r"400.*torch.Size\(\[3\]\)"):
            client.push({"model.norm.weight": torch.ones(3)})
        client.push(true_weights(SMOLLM))
    assert server.generate() == before


def test_a_running_request_outlives_a_push(servers):
    server = servers[0]
    with client_of(server.url) as client, ThreadPoolExecutor(1) as pool:
        weights, running = true_weights(SMOLLM), pool.submit(server.generate, 100)
        eventually(lambda: server.ask("/v1/loads")["loads"][0]["num_running_reqs"], SECONDS)
        client.push(weights)
        assert not running.done()
        assert len(running.result(SECONDS)[1]) == 100


def test_a_push_that_is_not_to_pause_is_refused_by_a_running_server(servers):
    client = client_of(servers[0].url, pause=None)
    with client, pytest.raises(ValueError, match="not paused"):
        client.push(true_weights(SMOLLM))


def test_a_wrong_key_and_a_server_without_one_are_explained(servers):
    with pytest.raises(RendezvousError, match=r"401.*admin_api_key"):
        client_of(servers[0].url, api_key="wrong")
    with Sglang(SMOLLM) as keyless, pytest.raises(RendezvousError) as raised:
        client_of([servers[0].url, keyless.wait().url])
    raised.match(f"at {keyless.url}, .*403.*restart it with one")
    assert servers[0].generate()[0].startswith(" Paris")
