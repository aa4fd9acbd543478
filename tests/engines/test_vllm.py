"""vLLM servers with our plug-in, on the CPU. Its own backends need a GPU."""

import functools
import hashlib
import itertools
import shutil
from datetime import timedelta

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from stateless_pg import AbortedError, RendezvousError
from stateless_pg.integrations.vllm import WeightClient
from stateless_pg.integrations.vllm._routes import VllmRoutes
from stateless_pg.testing import get_open_port
from tests.engines.servers import (
    PYTHIA,
    SECONDS,
    SMOLLM,
    START_SECONDS,
    Vllm,
    random_weights,
    true_weights,
)
from tests.engines.trainers import garble_and_restore, kill_one_in_mid_push
from tests.support import HOST, results

pytestmark = pytest.mark.timeout(2 * START_SECONDS)
client_of = functools.partial(WeightClient, device="cpu", timeout=SECONDS)


def _push_shards(rank, port, urls):
    place = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=SECONDS)}
    torch.distributed.init_process_group("gloo", init_method=f"tcp://{HOST}:{port}", **place)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    with client_of(urls, group=torch.distributed.group.WORLD) as client:
        return client.push(model, version="sharded").tensors


class TestTwoServers:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls):
        with Vllm(SMOLLM) as one, Vllm(SMOLLM) as two:
            yield one.wait(), two.wait()

    def test_random_weights_garble_them_and_the_true_ones_restore_them(self, servers):
        with client_of([f"{server.url}/v1/" for server in servers]) as client:
            assert garble_and_restore(client, servers, SMOLLM).startswith(" Paris")

    def test_a_head_that_is_tied_to_the_embedding_changes_with_it(self, servers):
        server, weights = servers[0], true_weights(SMOLLM)
        before, name = server.generate(), "model.embed_tokens.weight"
        first, unused = before[1][0], len(weights[name]) - 1
        swapped = weights[name].clone()
        swapped[[first, unused]] = swapped[[unused, first]]
        with client_of(server.url) as client:
            client.push(weights | {name: swapped})
            after = server.generate()
            client.push(weights)
        assert after[1] == [unused if token == first else token for token in before[1]]

    def test_a_part_of_a_fused_layer_is_refused_and_a_whole_one_is_taken(self, servers):
        server, before, weights = servers[0], servers[0].generate(), true_weights(SMOLLM)
        with client_of(server.url) as client:
            for left_out, text in [("k_proj", "qkv_proj lacks shard 'k'"), ("up_", "shard 1")]:
                with pytest.raises(AbortedError, match=text):
                    client.push({name: w for name, w in weights.items() if left_out not in name})
                assert server.ask("/is_paused") == {"is_paused": True}
            client.push(weights)
            client.push({name: w for name, w in weights.items() if "attn" in name}, partial=True)
        assert server.generate() == before

    @pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
    def test_a_push_follows_one_whose_source_raised(self, servers, kind):
        def source():
            yield from itertools.islice(random_weights(SMOLLM).items(), 100)
            raise kind

        server, before = servers[0], servers[0].generate()
        with client_of(server.url) as client:
            with pytest.raises(kind):
                client.push(source(), bucket_bytes=4 << 20)
            assert server.ask("/is_paused") == {"is_paused": True}
            client.push(true_weights(SMOLLM))
        assert server.generate() == before

    def test_a_new_trainer_follows_one_that_was_killed_in_mid_push(self, crowd, servers):
        before, urls = servers[0].generate(), [server.url for server in servers]
        kill_one_in_mid_push(crowd, functools.partial(client_of, urls), SMOLLM, "k_proj")
        assert servers[0].ask("/is_paused") == {"is_paused": True}
        assert servers[0].version() != "lost"
        with client_of(urls) as client:
            client.push(true_weights(SMOLLM))
        assert [server.generate() for server in servers] == [before] * 2

    def test_the_shards_of_an_fsdp2_trainer_restore_them(self, crowd, port, servers):
        before, urls = servers[0].generate(), [server.url for server in servers]
        with client_of(urls) as client:
            client.push(random_weights(SMOLLM))
        assert servers[1].generate() != before
        assert results(crowd.ranks(_push_shards, 2, port, urls), SECONDS) == [273] * 2
        assert [(each.generate(), each.version()) for each in servers] == [(before, "sharded")] * 2

    def test_a_replaced_client_is_told_and_leaves_the_server_running(self, servers):
        server, before = servers[0], servers[0].generate()
        with client_of(server.url) as old, client_of(server.url) as new:
            with pytest.raises(AbortedError, match="another client has connected"):
                old.push(random_weights(SMOLLM))
            old.close()
            assert server.generate() == before
            new.push(true_weights(SMOLLM))


class TestTwoWorkers:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        with Vllm(PYTHIA, "--tensor-parallel-size", "2") as started:
            yield started.wait()

    def test_random_weights_garble_it_and_the_true_ones_restore_it(self, server):
        with client_of(server.url) as client:
            garble_and_restore(client, [server], PYTHIA)

    def test_it_needs_no_restart_after_a_death_or_a_workers_error(self, crowd, server):
        before = server.generate()
        kill_one_in_mid_push(crowd, functools.partial(client_of, server.url), PYTHIA, "norm")
        with client_of(server.url) as client:
            client.push(true_weights(PYTHIA))
            assert server.generate() == before
            with pytest.raises(AbortedError, match="no_such"):
                client.push({"no_such.weight": torch.ones(1)})
            garbled = random_weights(PYTHIA)
            client.push(garbled)
            assert server.generate() != before
            client.push(true_weights(PYTHIA))
        assert server.generate() == before


def _save_a_mixture_of_experts(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_local_experts": 4}
    config = transformers.MixtralConfig(vocab_size=49152, initializer_range=0.1, **sizes)
    transformers.MixtralForCausalLM(config).bfloat16().save_pretrained(folder)
    for path in SMOLLM.glob("tokenizer*"):
        shutil.copy(path, folder)


def test_a_mixture_of_experts_generates_the_same_after_a_push(tmp_path):
    _save_a_mixture_of_experts(tmp_path)
    weights = true_weights(tmp_path)
    with Vllm(tmp_path) as server, client_of(server.wait().url) as client:
        before = server.generate()
        client.push({name: w for name, w in weights.items() if "norm" in name}, partial=True)
        assert server.generate() == before
        with pytest.raises(AbortedError, match="w2 of some experts"):
            client.push({name: w for name, w in weights.items() if "experts.3.w2" not in name})
        client.push({name: -w if ".w2." in name else w for name, w in weights.items()})
        assert server.generate() != before
        client.push(weights)
        assert server.generate() == before


def test_replicas_behind_an_outside_load_balancer_need_all_their_urls(tmp_path, monkeypatch):
    """vLLM allows that only for a mixture of experts, so this one is tiny and untrained.

    On the CPU such replicas cannot run a step, which even a pause takes, so checksums must do.
    """

    def checksums():
        asked = "/weight_checker", {"action": "checksum"}
        found = one.ask(*asked)["checksums"] | two.ask(*asked)["checksums"]
        emptied = hashlib.sha256().hexdigest()  # a linear layer's, which a CPU kernel has taken
        return {name: digest for name, digest in found.items() if digest != emptied}

    monkeypatch.setattr(VllmRoutes, "running", lambda routes: [])
    _save_a_mixture_of_experts(tmp_path)
    shared = "--data-parallel-size", "2", "--data-parallel-rpc-port", str(get_open_port())
    one, two = (Vllm(tmp_path, *shared, "--data-parallel-rank", rank) for rank in "01")
    with one, two:
        with pytest.raises(RendezvousError, match="no URL reaches replica 0"):
            client_of(two.wait().url)
        with client_of([two.url, one.wait().url], pause=None) as client:
            before = checksums()
            client.push(random_weights(tmp_path))
            assert {name[:3] for name in before if "experts" in name} == {"dp0", "dp1"}
            assert [name for name, digest in checksums().items() if before[name] == digest] == []
            client.push(true_weights(tmp_path))
            assert checksums() == before
