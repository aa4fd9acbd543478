"""Our trainer's side against vLLM's own server code. Run by `make test-peers`."""

import contextlib

import pytest
import torch

from stateless_pg import AbortedError, PeerLostError, PyNcclCommunicator, get_unique_id
from stateless_pg.integrations.vllm import WeightClient, connect
from tests.peers.vllm_server import CPU, VERSIONS, StockServer, load_transfer
from tests.support import DEADLINE, HOST, await_parent, results, tell
from tests.support.conformance import numbers
from tests.support.vllm_stand_in import SmallBuckets
from tests.support.vllm_weights import awkward, noise, through_one_buffer

pytestmark = pytest.mark.parametrize("version", VERSIONS)
each_backend = pytest.mark.parametrize("backend", ["nccl", "stateless_pg"])


@pytest.mark.parametrize("rendezvous", ["id", "store"])
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "unpacked"])
def test_its_workers_receive_our_weights_bit_for_bit(crowd, version, packed, rendezvous):
    server = StockServer(crowd, version, per_replica=2)
    options = {"packed": packed, "rendezvous": rendezvous, "timeout": DEADLINE}
    for bucket_bytes in (1 << 10, 1 << 20):  # the second client takes the first one's place
        with WeightClient(server.url, CPU, **options) as client:
            client.push(awkward(packed), bucket_bytes=bucket_bytes, version=1)
            server.assert_loaded(awkward(packed))
            lazy = through_one_buffer(awkward(packed, seed=7))
            client.push(lazy, bucket_bytes=bucket_bytes, version=2)
            server.assert_loaded(awkward(packed, seed=7))
    assert server.get("/weight_info") == {"weight_version": "2"}
    assert server.get("/is_paused") == {"is_paused": False}


@pytest.mark.parametrize("packed", [None, True])
def test_a_build_of_unknown_version_receives_them_too(crowd, version, packed):
    server = StockServer(crowd, version, shown_version="0.37.0")
    # On the host library, unlike NCCL, the two layouts differ on a batch that has no bytes.
    weights = {name: each for name, each in awkward(packed).items() if each.numel()}
    with SmallBuckets(server.url, CPU, packed=packed, timeout=DEADLINE) as client:
        client.push(weights)
    server.assert_loaded(weights)


def test_a_known_release_gets_one_packed_broadcast_for_a_bucket(crowd, version, monkeypatch):
    def counting(comm, tensor, src):
        sent.append(tensor.nbytes)
        broadcast(comm, tensor, src)

    server, sent, broadcast = StockServer(crowd, version), [], PyNcclCommunicator.broadcast
    monkeypatch.setattr(PyNcclCommunicator, "broadcast", counting)
    weights = {name: noise(seed, torch.bfloat16, 3) for seed, name in enumerate("abc")}
    with WeightClient(server.url, CPU, timeout=DEADLINE) as client:
        client.push(weights)
    assert sent == ([6, 6, 6] if version == "0.33.0" else [16 + 16 + 6])
    server.assert_loaded(weights)


@each_backend
def test_a_fleet_receives_our_weights_bit_for_bit(crowd, version, backend):
    servers = [StockServer(crowd, version, 1, count, backend=backend) for count in (2, 1)]
    with SmallBuckets([server.url for server in servers], CPU, timeout=DEADLINE) as client:
        client.push(awkward(True), version=1)
    for server in servers:
        server.assert_loaded(awkward(True))
        assert server.get("/weight_info") == {"weight_version": "1"}


@each_backend
def test_data_parallel_replicas_all_receive_a_module(crowd, version, backend):
    server = StockServer(crowd, version, replicas=2, per_replica=2, backend=backend)
    model = torch.nn.Sequential(torch.nn.Linear(1500, 1100), torch.nn.BatchNorm1d(1100))
    with WeightClient(server.url, CPU, timeout=DEADLINE) as client:
        client.push(model)
    server.assert_loaded(model.state_dict())


def test_a_workers_error_is_the_cause_and_the_next_push_succeeds(crowd, version, caplog):
    server = StockServer(crowd, version, per_replica=2)
    weights = {name: noise(1, torch.float32, 1 << 20) for name in ("unknown", "a", "b")}
    for packed in (True, False):
        with WeightClient(server.url, CPU, packed=packed, timeout=DEADLINE) as client:
            with pytest.raises(AbortedError, match=r"500.*no parameter named 'unknown'"):
                client.push(weights, version="bad")
            assert server.get("/is_paused") == {"is_paused": True}
            assert server.get("/weight_info") != {"weight_version": "bad"}
            client.push(awkward(packed))
            server.assert_loaded(awkward(packed))
    assert "may go unheard" not in caplog.text


def test_a_push_that_is_not_to_pause_is_refused_until_the_server_is_paused(crowd, version):
    server, weights = StockServer(crowd, version), {"a": torch.ones(1)}
    with WeightClient(server.url, CPU, pause=None, timeout=DEADLINE) as client:
        with pytest.raises(ValueError, match="not paused"):
            client.push(weights)
        server.get("/pause", "POST")
        client.push(weights)
    server.assert_loaded(weights)


@each_backend
def test_only_the_later_releases_refuse_an_incomplete_update(crowd, version, backend):
    server = StockServer(crowd, version, required={"a", "b"}, backend=backend)
    checks = version != "0.33.0"
    refusal = pytest.raises(AbortedError, match="did not load 1 parameters")
    client = WeightClient(server.url, CPU, timeout=DEADLINE)
    with client, refusal if checks else contextlib.nullcontext():
        client.push({"a": torch.ones(1)})
    assert server.get("/is_paused") == {"is_paused": checks}


def _failing_source():
    yield from awkward(True).items()
    raise ZeroDivisionError


def test_an_update_that_its_source_cut_short_is_replaced_by_the_next(crowd, version):
    server = StockServer(crowd, version, per_replica=2, required=set(awkward(True)))
    with SmallBuckets(server.url, CPU, timeout=DEADLINE) as client:
        with pytest.raises(ZeroDivisionError):
            client.push(_failing_source(), version=1)
        assert all(server.get("/report"))
        assert server.get("/weight_info") == {"weight_version": None}
        client.push(awkward(True, seed=3))
    server.assert_loaded(awkward(True, seed=3))


def _stall_in_an_update(url):
    def source():
        yield from awkward(True).items()
        tell()
        await_parent()

    SmallBuckets(url, CPU).push(source())


def test_a_new_trainer_takes_over_from_one_that_was_killed_in_an_update(crowd, version):
    server = StockServer(crowd, version, required=set(awkward(True)))
    trainer = crowd.start(_stall_in_an_update, server.url)
    trainer.hear()
    assert all(server.get("/report"))
    trainer.kill()
    with WeightClient(server.url, CPU, timeout=DEADLINE) as client:
        client.push(awkward(True, seed=3))
    server.assert_loaded(awkward(True, seed=3))
    assert server.get("/is_paused") == {"is_paused": False}


def test_with_the_plugin_a_death_a_workers_error_and_a_takeover_need_no_restart(crowd, version):
    server = StockServer(crowd, version, 1, 2, required=set(awkward(True)), backend="stateless_pg")
    trainer = crowd.start(_stall_in_an_update, server.url)
    trainer.hear()
    trainer.kill()
    with WeightClient(server.url, CPU, timeout=DEADLINE) as old:
        with pytest.raises(AbortedError, match="no parameter named 'unknown'"):
            old.push({"unknown": torch.ones(1)})
        server.get("/report")
        old.push(awkward(True))
        server.assert_loaded(awkward(True))
        with WeightClient(server.url, CPU, timeout=DEADLINE) as new:
            with pytest.raises(AbortedError, match="another client has connected"):
                old.push(awkward(True))
            new.push(awkward(True, seed=3))
    server.assert_loaded(awkward(True, seed=3))
    assert server.get("/is_paused") == {"is_paused": False}


def test_a_front_end_that_dies_is_the_cause(crowd, version):
    server = StockServer(crowd, version)

    def source():
        yield from awkward(True).items()
        server.front.kill()
        server.front.process.join()

    client = SmallBuckets(server.url, CPU, timeout=DEADLINE)
    with client, pytest.raises(PeerLostError, match="went away during POST /update_weights"):
        client.push(source())


def _mixed_rank(rank, version, ours, port, unique_id):
    if rank in ours and unique_id:
        comm = connect(unique_id=unique_id, rank=rank, world_size=3, device=CPU, timeout=DEADLINE)
    elif rank in ours:
        comm = connect(HOST, port, rank, 3, CPU, timeout=DEADLINE)
    else:
        load_transfer(version)
        from vllm.distributed.weight_transfer import nccl_common

        if unique_id:
            comm = nccl_common.uid_init_process_group(unique_id, rank, 3, CPU)
        else:
            comm = nccl_common.stateless_init_process_group(HOST, port, rank, 3, CPU)
    return comm.all_reduce(numbers(rank, 1000)).tolist()


@pytest.mark.parametrize("by", ["id", "store"])
@pytest.mark.parametrize("ours", [{0}, {1}, {0, 2}, {1, 2}], ids=str)
def test_connect_takes_any_places_among_its_ranks(crowd, port, version, ours, by):
    unique_id = bytes(get_unique_id(CPU)) if by == "id" else None
    summed = results(crowd.ranks(_mixed_rank, 3, version, ours, port, unique_id))
    assert summed == [sum(numbers(rank, 1000) for rank in range(3)).tolist()] * 3
