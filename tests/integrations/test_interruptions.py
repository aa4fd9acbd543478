"""Ending a push from outside it, with vLLM's plug-in and with SGLang, against stand-ins."""

import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from stateless_pg import ClosedError
from tests.support import DEADLINE, caught, eventually, holdings, sglang_stand_in, tell
from tests.support import vllm_stand_in as vllm
from tests.support.vllm_plugin_stand_in import PluginStandIn
from tests.support.vllm_stand_in import ONE, assert_holds_no_more_than

PROMPTLY = DEADLINE / 6
pytestmark = [
    pytest.mark.long,
    pytest.mark.parametrize(
        ("make", "engine"),
        [(PluginStandIn, vllm), (sglang_stand_in.StandIn, sglang_stand_in)],
        ids=["plugin", "sglang"],
    ),
]


@pytest.mark.parametrize("step", ["INIT", "UPDATE"])
def test_ctrl_c_ends_any_wait_and_like_dropping_the_client_leaves_nothing(
    crowd, make, engine, step
):
    def push_to(url):
        with engine.client_of(url) as client:
            client.push(ONE)

    def interrupted(url, healthy_url):
        push_to(healthy_url)  # torch keeps a few descriptors from first use
        before = holdings()
        gc.disable()
        engine.client_of(healthy_url).push(ONE)
        assert_holds_no_more_than(before)
        tell()
        outcome = caught(push_to, url)
        assert_holds_no_more_than(before)
        return type(outcome.error), outcome.ended

    route = getattr(engine, step)
    server = make(crowd, 1, faults={route: "hang"})
    trainer = crowd.start(interrupted, server.url, make(crowd, 1).url)
    trainer.hear()
    eventually(lambda: route in server.routes())
    sent = trainer.signal(signal.SIGINT)
    kind, ended = trainer.result()
    assert kind is KeyboardInterrupt and ended - sent < PROMPTLY


def test_close_ends_another_threads_push(crowd, make, engine):
    server = make(crowd, 1, faults={engine.UPDATE: "hang"})
    client = engine.client_of(server.url)
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(client.push, ONE)
        eventually(lambda: engine.UPDATE in server.routes())
        client.close()
        assert isinstance(pushing.exception(PROMPTLY), ClosedError)
