"""`WeightClient` over the real NCCL, against the stand-in for vLLM's server."""

import functools

import pytest
import torch

from stateless_pg import AbortedError, PeerLostError
from tests.gpu.support import SECONDS, take_gpu
from tests.support import await_parent, caught, tell
from tests.support.vllm_plugin_stand_in import PluginStandIn
from tests.support.vllm_stand_in import UPDATE, SmallBuckets, StandIn
from tests.support.vllm_weights import awkward, through_one_buffer


def _on_a_slow_side_stream(weights, device):
    side = torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(side):  # which stays current while the client copies each tensor
        for pair in weights.items():
            torch.cuda._sleep(50_000_000)
            yield pair


def _train(options):
    device = take_gpu(0, 2)
    weights = awkward(options["packed"])
    on_gpu = {name: tensor.detach().to(device) for name, tensor in weights.items()}
    tell()
    url = await_parent()
    with SmallBuckets(url, device, timeout=SECONDS, **options) as client:
        while what := await_parent():
            if what == "fail":
                outcome = caught(client.push, on_gpu)
                tell((type(outcome.error), outcome.seconds))
                continue
            sources = {"gpu": on_gpu, "cpu": weights, "lazy": through_one_buffer(weights)}
            sources["side stream"] = _on_a_slow_side_stream(on_gpu, device)
            client.push(sources[what])
            tell()


def _start(crowd, **options):
    trainer = crowd.start(_train, options, start_method="spawn")
    server = StandIn(crowd, 1, find_device=functools.partial(take_gpu, 1, 2))
    trainer.hear(SECONDS)
    trainer.resume(server.url)
    return trainer, server


def _order(trainer, what):
    trainer.resume(what)
    return trainer.hear(SECONDS)


@pytest.mark.parametrize(("packed", "rendezvous"), [(True, "id"), (False, "store")])
def test_weights_from_any_device_arrive_bit_for_bit(crowd, packed, rendezvous):
    trainer, server = _start(crowd, packed=packed, rendezvous=rendezvous)
    for what in ("gpu", "cpu", "lazy", "side stream"):
        _order(trainer, what)
        server.assert_loaded(awkward(packed))
    trainer.resume(None)
    trainer.result()


def test_an_http_error_or_a_death_ends_the_wait_in_nccl(crowd):
    trainer, server = _start(crowd, packed=True)
    for fault, expected in [((500, "out of memory"), AbortedError), ("die", PeerLostError)]:
        _order(trainer, "gpu")  # the second time, it reconnects
        server.assert_loaded(awkward(True))
        server.fail({UPDATE: fault})
        kind, seconds = _order(trainer, "fail")
        assert kind is expected and seconds < SECONDS / 10
    trainer.resume(None)
    trainer.result()


def _push_from_the_gpu(url, shares_it):
    device = take_gpu(0, 1 if shares_it else 2)
    weights = {name: tensor.detach().to(device) for name, tensor in awkward(True).items()}
    with SmallBuckets(url, "cpu" if shares_it else device, timeout=SECONDS) as client:
        client.push(weights)


@pytest.mark.parametrize("shares_it", [False, True], ids=["nccl", "ipc"])
def test_the_plugin_receives_on_its_gpu(crowd, shares_it):
    find_device = functools.partial(take_gpu, *((0, 1) if shares_it else (1, 2)))
    server = PluginStandIn(crowd, 1, find_device=find_device, start_method="spawn")
    crowd.start(_push_from_the_gpu, server.url, shares_it, start_method="spawn").result(SECONDS)
    server.assert_loaded(awkward(True))
