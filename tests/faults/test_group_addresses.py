"""Addresses work as people type them, and only the one asked for is bound."""

import socket
import threading

import pytest

from stateless_pg import GroupTimeoutError, RendezvousError, RendezvousServer, StatelessProcessGroup
from stateless_pg.testing import get_open_port
from tests.support import DEADLINE, HOST, caught, results
from tests.support.groups import create, expect, join, listeners
from tests.support.namespaces import Network


def gather_at(rank, host, port, options=None):
    options = {"timeout": DEADLINE} | (options or {})
    group = StatelessProcessGroup.create(host, port, rank, 2, **options)
    bound = listeners()
    assert group.all_gather_obj(rank) == [0, 1]
    return bound


@pytest.mark.parametrize(
    ("host", "bound"),
    [
        ("127.0.0.1", "127.0.0.1"),
        (" 127.0.0.2 ", "127.0.0.2"),
        ("localhost", "127.0.0.1"),
        ("host0", "10.77.0.1"),
        ("::1", "::1"),
        ("[::1]", "::1"),
        ("0.0.0.0", "0.0.0.0"),
        ("", "0.0.0.0"),
        ("::", "::"),
    ],
)
def test_each_form_of_host_works_and_binds_only_itself(crowd, host, bound):
    with Network(1) as (machine,):
        ranks = [crowd.start(machine.run, gather_at, rank, host, "29500") for rank in range(2)]
        at_host, at_member = results(ranks)
    assert at_host == {(bound, 29500)}
    assert at_member == set()


@pytest.mark.parametrize(
    "form", ["127.0.0.1:{}", "tcp://127.0.0.1:{}/", "localhost:{}", "[::1]:{}"]
)
def test_join_takes_each_form_of_address(form):
    with RendezvousServer("::1" if "::" in form else HOST) as server:
        port = server.address.rpartition(":")[2]
        for address in (server.address, form.format(port)):
            with join(address, 0, 1) as group:
                assert group.all_gather_obj(address) == [address]


def test_bind_host_serves_an_address_that_is_not_the_hosts_own(crowd):
    with Network(2) as (near, far):
        refused = crowd.start(near.run, caught, gather_at, 0, far.ip, 29500)
        expect(refused.result(), RendezvousError, None, "bind_host")
        options = {"bind_host": "0.0.0.0"}
        host = crowd.start(near.run, gather_at, 0, "10.77.0.200", 29500, options)
        member = crowd.start(far.run, gather_at, 1, near.name, 29500, options)
        assert ("0.0.0.0", 29500) in results([host, member])[0]


@pytest.mark.parametrize("listening", [False, True])
def test_a_bound_socket_leaves_no_window_for_the_port_to_be_taken(crowd, listening):
    with socket.socket() as given:
        given.bind((HOST, 0))
        if listening:
            given.listen()
        port = given.getsockname()[1]
        bound, _ = results(crowd.ranks(gather_at, 2, HOST, port, {"listen_socket": given}))
    assert (HOST, port) in bound


def test_a_world_of_one_may_take_port_zero():
    with create(0, 0, 1) as group:
        assert (HOST, int(group.address.rpartition(":")[2])) in listeners()


def test_a_port_that_is_taken_is_refused_at_once(port):
    with socket.create_server((HOST, 0)) as holder:
        taken, before = holder.getsockname()[1], listeners()
        for argument, outcome in (
            ("port", caught(create, taken, 0, 2)),
            ("port", caught(RendezvousServer, HOST, taken)),
            ("http_port", caught(RendezvousServer, HOST, port, http_port=taken)),
        ):
            expect(outcome, RendezvousError, None, f"{HOST}:{taken}", f"another {argument}")
            assert outcome.seconds < 1
        assert listeners() == before


@pytest.mark.parametrize("silent", [False, True], ids=["unknown name", "silent resolver"])
def test_a_name_that_does_not_resolve_is_reported_on_time(monkeypatch, silent):
    released = threading.Event()

    def resolver(host, port, *, flags, **_):
        if silent and not flags:
            released.wait(DEADLINE)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    try:
        for rank, kind in enumerate([RendezvousError, GroupTimeoutError]):
            outcome = caught(StatelessProcessGroup.create, "nowhere", 1, rank, 2, timeout=0.1)
            expect(outcome, kind, None, "'nowhere'")
            assert outcome.seconds < 1.1
    finally:
        released.set()


def test_a_launchers_variables_do_not_affect_a_private_group(crowd, port, monkeypatch):
    for name, value in {
        "RANK": 5,
        "LOCAL_RANK": 5,
        "WORLD_SIZE": 8,
        "MASTER_ADDR": HOST,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "USE_LIBUV": 0,
        "SLURM_PROCID": 5,
        "SLURM_NTASKS": 8,
        "DIST_INIT_METHOD": f"tcp://{HOST}:{get_open_port()}",
    }.items():
        monkeypatch.setenv(name, str(value))

    def job(rank):
        group = create(port, rank, 2)
        return group.all_gather_obj((group.rank, group.local_rank, group.world_size))

    assert results(crowd.ranks(job, 2)) == [[(0, 0, 2), (1, 1, 2)]] * 2
