"""`WeightClient` when all goes well, against a stand-in for vLLM's server."""

import gc
import itertools
import pickle
import re
import shutil
import socket
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from stateless_pg import ClosedError, RendezvousError
from stateless_pg.integrations import vllm
from stateless_pg.weights import Slice
from tests.support import HOST, caught, holdings
from tests.support.vllm_stand_in import (
    FINISH,
    INIT,
    ONE,
    SERVER_INFO,
    SHUTDOWN,
    START,
    UPDATE,
    StandIn,
    assert_holds_no_more_than,
    client_of,
)
from tests.support.vllm_weights import awkward, noise, through_one_buffer


def test_the_exports_are_pinned_and_vllm_is_not_imported():
    assert vllm.__all__ == ["WeightClient", "connect"]
    assert "vllm" not in sys.modules


@pytest.mark.parametrize(
    ("packed", "version", "rendezvous"),
    [(True, "0.35.0", "id"), (True, "0.33.0", "store"), (False, "0.35.0", "store")],
)
def test_every_kind_of_tensor_arrives_bit_for_bit(crowd, packed, version, rendezvous):
    server, weights = StandIn(crowd, version=version), awkward(packed)
    with client_of(server.url, packed=packed, rendezvous=rendezvous) as client:
        summary = client.push(weights, version=3)
        server.assert_loaded(weights)
        client.push(through_one_buffer(awkward(packed, seed=5)))
        server.assert_loaded(awkward(packed, seed=5))
    nbytes = sum(tensor.nbytes for tensor in weights.values())
    assert (summary.version, summary.tensors, summary.bytes) == (3, len(weights), nbytes)


@pytest.mark.parametrize(
    ("shown", "asked", "packed", "requests"),
    [
        ("0.35.0+cu129", None, True, 1),
        ("0.35.1", None, True, 3),
        ("0.33.0", None, True, 3),
        ("0.35.0+fork", None, False, 1),
        ("0.35.0rc1.dev4", None, False, 1),
        ("0.36.0", None, True, 1),
        ("0.36.1", None, True, 3),
        ("0.37.0", None, False, 1),
        (None, None, False, 1),
        ("0.37.0", True, True, 3),
    ],
)
def test_a_layout_is_never_guessed(crowd, shown, asked, packed, requests):
    server = StandIn(crowd, 1, shown, faults={} if shown else {"/version": (404, "")})
    weights = {name: noise(seed, torch.bfloat16, 3) for seed, name in enumerate("abc")}
    with client_of(server.url, packed=asked) as client:
        assert dict(server.requests())[INIT]["init_info"]["packed"] is packed
        client.push(weights)
    assert server.routes().count(UPDATE) == requests
    server.assert_loaded(weights)


def test_an_unknown_layout_gets_one_tensor_in_each_packed_request(crowd):
    server, weights = StandIn(crowd, 1, "0.37.0"), {name: torch.ones(4).bool() for name in "ab"}
    weights = {"aligned": torch.ones(4)} | weights
    with client_of(server.url, packed=True) as client:
        client.push(weights)
    updates = [body["update_info"]["names"] for route, body in server.requests() if route == UPDATE]
    assert updates == [[name] for name in weights]
    server.assert_loaded(weights)


def test_a_module_goes_without_its_wrappers_and_extra_state_but_their_names_are_refused(crowd):
    server, plain = StandIn(crowd, 1), torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
    with client_of(server.url) as client:
        client.push(torch.nn.DataParallel(plain))
        server.assert_loaded(plain.state_dict())
        client.push(ONE | {"a._extra_state": None})
        server.assert_loaded(ONE)
        server.requests()
        with pytest.raises(TypeError, match="extra state that is no tensor"):
            client.push(ONE | {"b._extra_state": {"scale": 2}})
        for name, form in itertools.product(("module.w", "a._orig_mod.w"), (dict, iter)):
            with pytest.raises(ValueError, match=r"wrapper's prefix.*pass the module itself"):
                client.push(form([(name, torch.ones(1))]))
        assert server.routes() == []
        client.push(both := ONE | {"module.w": torch.ones(1)})
    server.assert_loaded(both)


def test_a_replaced_client_reconnects_and_does_not_disconnect_its_successor(crowd):
    server = StandIn(crowd, 1)
    with client_of(server.url) as first:
        second = client_of(server.url)
        server.requests()
        first.push(ONE)
        assert INIT in server.routes()
        server.assert_loaded(ONE)
        second.close()
        first.push(ONE)
        assert {INIT, SHUTDOWN}.isdisjoint(server.routes())
    server.assert_loaded(ONE)


def test_a_progress_bar_counts_the_bytes_if_asked(crowd, capsys):
    weights = {name: torch.zeros(250) for name in "abc"}
    with client_of(StandIn(crowd, 1).url) as client:
        client.push(weights)
        assert capsys.readouterr().err == ""
        client.push(weights, progress=True)
        assert re.search(r"push: 100%.*3\.00k/3\.00k", capsys.readouterr().err)
        client.push(iter(weights.items()), progress=True)
        assert "push: 3.00kB" in capsys.readouterr().err


def test_a_push_is_framed_by_a_pause_and_carries_its_version(crowd):
    server = StandIn(crowd, 1)
    model = torch.nn.BatchNorm1d(3)
    with client_of(server.url) as client:
        assert server.routes() == ["/get_world_size", SERVER_INFO, "/version", INIT]
        client.push(model, version=7)
    requests = dict(server.requests())
    assert list(requests) == ["/pause?mode=keep", START, UPDATE, FINISH, "/resume", SHUTDOWN]
    assert requests[FINISH] == {"weight_version": "7"}
    server.assert_loaded(model.state_dict())

    with client_of(server.url, pause=None) as client:
        with pytest.raises(ValueError, match="the server is not paused"):
            client.push(model)
        assert START not in server.routes()
        server.pause()
        client.push(model.named_parameters())
        assert server.routes() == ["/is_paused", START, UPDATE, FINISH]


def test_a_lazy_sources_tensors_are_not_kept(crowd):
    server, made = StandIn(crowd, 1), []

    def make(size):
        assert not any(ref() for ref in made)
        memory = bytearray(size)
        view = memoryview(memory)
        made.append(weakref.ref(view))
        return torch.frombuffer(view, dtype=torch.uint8)

    sizes = [600, 600, 5000, 5000, 16, 5000, 16]
    with client_of(server.url) as client:
        summary = client.push((str(i), make(size)) for i, size in enumerate(sizes))
    assert summary.bytes == sum(sizes)


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:{}/a/b", " HTTP://localhost:{}/a/b/ ", "0.0.0.0:{}/a/b", "0.0.0.0:{}/a/b/v1/"],
)
def test_urls_work_as_people_type_them_and_proxies_are_ignored(crowd, port, monkeypatch, url):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, f"http://{HOST}:{port}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server = StandIn(crowd, 1, prefix="/a/b", key="s3cret")
    with client_of(url.format(server.port), api_key="s3cret") as client:
        client.push(ONE)
        assert "s3cret" not in repr(client)
    server.assert_loaded(ONE)


def test_the_store_is_at_this_hosts_end_of_the_connection_and_then_closes(crowd):
    try:
        server = StandIn(crowd, 1, host="::1")
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    with client_of(f"[::1]:{server.port}", rendezvous="store") as client:
        info = dict(server.requests())[INIT]["init_info"]
        assert info["master_address"] == "::1"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("::1", info["master_port"]))
        client.push(ONE)
    server.assert_loaded(ONE)


def test_the_stores_address_can_be_chosen(crowd, port):
    server = StandIn(crowd, 1)
    client_of(server.url, rendezvous="store", host="localhost", port=port, bind_host=HOST).close()
    info = dict(server.requests())[INIT]["init_info"]
    assert (info["master_address"], info["master_port"]) == ("localhost", port)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate(crowd, tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    command += f" -subj /CN=test -addext subjectAltName=IP:{HOST}"
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    server = StandIn(crowd, 1, certificate=(certificate, key))
    url = f"https://{HOST}:{server.port}"
    with pytest.raises(RendezvousError, match="certificate is not trusted"):
        client_of(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    with client_of(url) as client:
        client.push(ONE)
    server.assert_loaded(ONE)


def test_it_waits_for_a_server_that_is_still_starting(crowd):
    server = StandIn(crowd, 1, late=True)
    starter = threading.Timer(0.1, server.process.resume)
    starter.start()
    with client_of(server.url) as client:
        client.push(ONE)
    starter.join()
    server.assert_loaded(ONE)


def test_threads_take_turns(crowd):
    server = StandIn(crowd, 1)
    server.pause()
    with client_of(server.url, pause=None) as client:
        server.requests()
        threads = [threading.Thread(target=client.push, args=(ONE,)) for _ in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert server.routes() == ["/is_paused", START, UPDATE, FINISH] * 3


def _close_or_drop(url, rendezvous):
    client_of(url, rendezvous=rendezvous).close()  # torch keeps a few descriptors from first use
    gc.disable()
    before = holdings()
    with client_of(url, rendezvous=rendezvous) as client:
        client.push(awkward(True))
    assert_holds_no_more_than(before)
    client_of(url, rendezvous=rendezvous).push(awkward(True))
    assert_holds_no_more_than(before)


@pytest.mark.parametrize("rendezvous", ["id", "store"])
def test_closing_or_dropping_it_leaves_nothing(crowd, rendezvous):
    crowd.start(_close_or_drop, StandIn(crowd, 1).url, rendezvous).result()


def _use_in_a_child(client):
    error = caught(client.push, ONE).error
    client.close()
    return type(error)


def test_it_is_closed_after_close_and_in_a_forked_child(crowd):
    server = StandIn(crowd, 1)
    with client_of(server.url) as client:
        assert crowd.start(_use_in_a_child, client).result() is ClosedError
        client.push(ONE)
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(client)
    client.close()
    with pytest.raises(ClosedError):
        client.push(ONE)
    assert server.routes().count(SHUTDOWN) == 1


def test_bad_weights_are_refused_before_the_server_hears_of_them(crowd):
    server = StandIn(crowd, 1)
    large = {"large": torch.zeros(5000)}
    with client_of(server.url, packed=False) as client:
        server.requests()
        for weights, kind, text in [
            ({}, ValueError, "no weights"),
            (iter([]), ValueError, "no weights"),
            (torch.nn.Linear(2, 2).parameters(), TypeError, "named_parameters"),
            (large | {"b": 1.5}, TypeError, "'b' must be a torch.Tensor"),
            (large | {"b": Slice(torch.ones(1), [2], [0])}, TypeError, "get_model_state_dict"),
            (large | {"b": torch.ones(2).bool()}, TypeError, "'b' is torch.bool.*packed=True"),
        ]:
            with pytest.raises(kind, match=text):
                client.push(weights)
        with pytest.raises(TypeError, match="version"):
            client.push(ONE, version=1.5)
        with pytest.raises(ValueError, match="at least 16"):
            client.push(ONE, bucket_bytes=0)
        assert server.routes() == []
        client.push(ONE)
        assert INIT not in server.routes()


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"url": None}, TypeError, "url must be a string"),
        ({"url": ""}, ValueError, "not a server's URL"),
        ({"url": "ftp://127.0.0.1"}, ValueError, "not a server's URL"),
        ({"url": "::1:8000"}, ValueError, "for IPv6"),
        ({"url": "127.0.0.1:70000"}, ValueError, "not a server's URL"),
        ({"url": "127.0.0.1:1/?a=b"}, ValueError, "not a server's URL"),
        ({"url": "http://me:s3cret@127.0.0.1:1"}, ValueError, "pass api_key"),
        ({"url": "http://me:a/s3cret@127.0.0.1:1"}, ValueError, "pass api_key"),
        ({"url": "127.0.0.1:1/v1?api_key=s3cret"}, ValueError, "not a server's URL"),
        ({"url": "127.0.0.1:1,http://me:s3cret@127.0.0.1:2"}, ValueError, "pass api_key"),
        ({"url": []}, ValueError, "list of URLs is empty"),
        ({"url": ["127.0.0.1:1", None]}, TypeError, "url must be a string"),
        ({"url": ["127.0.0.1:1", "http://127.0.0.1:1/v1"]}, ValueError, "listed twice"),
        ({"backend": "ipc"}, ValueError, "backend must be"),
        ({"group": 2}, TypeError, "group must be"),
        ({"api_key": "s3cret\n"}, ValueError, "no line break"),
        ({"pause": True}, ValueError, "pause must be"),
        ({"packed": "no"}, TypeError, "True, False or None"),
        ({"rendezvous": "tcp"}, ValueError, "'id' or 'store'"),
        ({"port": 29500}, ValueError, "rendezvous='store'"),
        ({"timeout": -1}, ValueError, "timeout"),
    ],
)
def test_bad_arguments_are_refused(port, options, kind, text):
    with pytest.raises(kind, match=text) as raised:
        client_of(**{"url": f"{HOST}:{port}", "timeout": 0} | options)
    assert "s3cret" not in str(raised.value)
