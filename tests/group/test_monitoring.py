"""/healthz and /metrics."""

import contextlib
import http.client
import socket
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stateless_pg import RendezvousServer
from stateless_pg._os.address import parse_address
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, tell
from tests.support.groups import await_waiters, freeze, is_listening, join, listeners
from tests.support.namespaces import Network


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("STATELESS_PG_STORE_MIB", "64")
    monkeypatch.setenv("STATELESS_PG_TOKEN", "secret")
    with RendezvousServer(http_port=0) as started:
        yield started
        assert fetch(started.http_address, "/healthz") == (200, "ok\n")


def fetch(address, path, method="GET", seconds=DEADLINE, **headers):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=seconds)) as connection:
        connection.request(method, path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def figures(server, **headers):
    """Those that are not zero."""
    families = text_string_to_metric_families(fetch(server.http_address, "/metrics", **headers)[1])
    return {
        " ".join([each.name.removeprefix("stateless_pg_"), *each.labels.values()]): each.value
        for family in families
        for each in family.samples
        if each.value
    }


def test_the_figures_follow_what_happens_and_name_nobody(crowd, server):
    def job(rank):
        group = join(server.address, rank, 3, "confidential")
        if rank == 0:
            group.store.set("hidden", bytes(1 << 20))
        tell(caught(group.barrier) if rank < 2 else None)
        await_parent()

    idle = {"store_limit_bytes": 64 << 20}
    assert figures(server) == idle
    began = time.monotonic()
    ranks = crowd.ranks(job, 3)
    ranks[2].hear()
    joiner = crowd.start(join, server.address, 0, 2, "unlisted")
    eventually(lambda: figures(server).get("store_bytes"))
    await_waiters(server.address, 3)
    seen = figures(server)
    assert 0 < seen.pop("longest_wait_seconds") < time.monotonic() - began
    assert 1 << 20 < seen.pop("store_bytes") < (1 << 20) + 4096
    assert seen == idle | {"groups live": 1, "groups forming": 1, "members": 4, "waits": 3}
    ranks[2].kill()
    [rank.hear() for rank in ranks[:2]]
    seen = figures(server)
    assert (seen["groups broken"], seen["members"], seen["failures_total lost"]) == (1, 3, 1)
    page = fetch(server.http_address, "/metrics")[1]
    for word in ("confidential", "unlisted", "hidden", "secret", HOST, socket.gethostname()):
        assert word not in page
    for child in (joiner, *ranks[:2]):
        child.kill()
    eventually(lambda: figures(server).keys() == {*idle, "failures_total lost"})


@pytest.mark.parametrize(
    "accept",
    [
        "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2",
        "application/openmetrics-text;version=x.y;escaping=",
        "text/plain;version=1.\xb2;escaping=\xff",
    ],
    ids=["Prometheus's", "no version", "not ASCII"],
)
def test_whatever_a_scraper_accepts_it_gets_the_figures(server, accept):
    assert figures(server, Accept=accept) == {"store_limit_bytes": 64 << 20}


def test_other_paths_and_methods_get_the_usual_answers(server):
    for method, path, status, body in [
        ("GET", "/healthz/?verbose=1", 200, "ok\n"),
        ("HEAD", "/metrics", 200, ""),
        ("GET", "/", 404, "there are /healthz and /metrics\n"),
        ("DELETE", "/metrics", 405, "use GET\n"),
    ]:
        assert fetch(server.http_address, path, method) == (status, body)


def connect(server):
    return socket.create_connection(parse_address(server.http_address), DEADLINE)


def test_a_request_may_come_in_pieces_and_in_an_old_version(server):
    with connect(server) as client, client.makefile("rb") as reply:
        for piece in (b"GET /hea", b"lthz HTTP/1.0\r", b"\n\r\n"):
            assert fetch(server.http_address, "/healthz")[0] == 200
            client.sendall(piece)
        assert reply.read().endswith(b"\r\n\r\nok\n")


@pytest.mark.parametrize(
    "garbage",
    [b"\x16\3\1\2\0\1\0\1\xfc\3\3", b"SPG\0\0\2\r\n\r\n", b"GET /" + b"x" * 40_000],
    ids=["TLS", "a member", "no end"],
)
def test_a_malformed_client_is_hung_up_on(server, garbage):
    with connect(server) as client, contextlib.suppress(ConnectionResetError):
        client.sendall(garbage)
        assert client.recv(100) == b""


def test_idle_clients_keep_out_no_probe_and_no_member(server):
    with contextlib.ExitStack() as flood:
        oldest, *_ = [flood.enter_context(connect(server)) for _ in range(100)]
        assert fetch(server.http_address, "/healthz") == (200, "ok\n")
        with join(server.address, 0, 1) as group:
            assert group.all_gather_obj("in") == ["in"]
        assert oldest.recv(1) == b""


def test_a_frozen_server_is_not_healthy(crowd):
    def run():
        with RendezvousServer(http_port=0) as running:
            tell(running.http_address)
            await_parent()

    child = crowd.start(run)
    address = child.hear()
    assert fetch(address, "/healthz")[0] == 200
    freeze(child)
    with pytest.raises(TimeoutError):
        fetch(address, "/healthz", seconds=0.1)


@pytest.mark.parametrize("host", ["127.0.0.1", "10.77.0.1", "0.0.0.0", "::1"])
def test_it_binds_as_the_main_port_does_and_is_freed_with_it(crowd, host):
    def run():
        with RendezvousServer(host, 29500, http_port="9090") as running:
            assert listeners() == {(host, 29500), (host, 9090)}
            assert fetch(running.http_address, "/healthz")[0] == 200
        return listeners(), is_listening(9090, host)

    with Network(1) as (machine,):
        assert crowd.start(machine.run, run).result() == (set(), False)


def test_there_is_none_unless_it_is_asked_for():
    with RendezvousServer() as running:
        assert running.http_address is None
