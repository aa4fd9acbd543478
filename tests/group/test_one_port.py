"""Everything goes through the one address that a member was given, and nothing else listens."""

import contextlib
import os
import random
import socket
from pathlib import Path

import pytest
import torch
from torch.distributed import PrefixStore

from stateless_pg import (
    GroupTimeoutError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousServer,
    StatelessProcessGroup,
)
from stateless_pg._group.client import join as joining
from stateless_pg._store.client import LocalClient
from stateless_pg._store.torch_store import StoreHost
from stateless_pg.cli import main
from tests.support import DEADLINE, HOST, caught, results, tell
from tests.support.forwarder import forward
from tests.support.groups import expect, fails, idle, is_listening, join, serve
from tests.support.namespaces import Network
from tests.support.raw import RawClient


def test_a_job_runs_through_one_forwarded_port_of_another_number(crowd, monkeypatch):
    def job(rank):
        group = join(f"{gateway.name}:4242", rank, 3)
        assert group.all_gather_obj(rank) == [0, 1, 2]
        assert group.broadcast_obj(large if rank == 2 else None, 2) == large
        group.send_obj((rank, large), (rank + 1) % 3)
        assert group.recv_obj((rank - 1) % 3) == ((rank - 1) % 3, large)
        group.store.set(f"from {rank}", large[rank:])
        assert group.store.get(f"from {2 - rank}") == large[2 - rank :]
        if rank == 2:
            return idle(group)
        with group.subgroup([1, 0]) as pair, PyNcclCommunicator(pair, "cpu", backend="shm") as comm:
            comm.all_reduce(total := torch.tensor([rank + 1]))
        tell(total.item())
        expect(caught(group.store.get, "never set"), PeerLostError, [2])
        return group.shrink().all_gather_obj(large[rank])

    large = random.Random(0).randbytes(5 << 20)
    monkeypatch.setenv("STATELESS_PG_TOKEN", "secret")
    with Network(3) as (gateway, near, far):
        crowd.start(gateway.run, serve, HOST, 29500).hear()
        crowd.start(gateway.run, forward, (gateway.ip, 4242), (HOST, 29500)).hear()
        ranks = [crowd.start(host.run, job, rank) for rank, host in enumerate([near, near, far])]
        assert [rank.hear() for rank in ranks] == [3, 3, None]
        ranks[2].kill()
        assert results(ranks[:2]) == [list(large[:2])] * 2


def test_a_group_over_a_groups_store_binds_the_address_that_leads_to_that_store(crowd):
    def job(rank):
        socket.sethostname("localhost")  # as good as a name that only its own host knows
        outer = join(f"{near.ip}:29500", rank, 2)
        inner = StatelessProcessGroup(rank, 2, PrefixStore("inner", outer.store), timeout=10)
        return inner.all_gather_obj(inner.address.partition(":")[0])

    with Network(2) as (near, far):
        crowd.start(near.run, serve, near.ip, 29500).hear()
        ranks = [crowd.start(host.run, job, rank) for rank, host in enumerate([far, near])]
        assert results(ranks) == [[far.ip] * 2] * 2


def open_to_others(pid):
    """Every socket in the process's network that a new client could reach."""

    def rows(table):
        lines = Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]
        return map(str.split, lines)

    found = [row[1] for table in ("tcp", "tcp6") for row in rows(table) if row[3] == "0A"]
    found += [row[1] for table in ("udp", "udp6") for row in rows(table)]
    return sorted(found + [row[7] for row in rows("unix") if row[7:]])


@pytest.mark.parametrize("http", [[], ["--http-port", "9090"]], ids=["plain", "monitored"])
def test_nothing_but_the_ports_asked_for_faces_the_network_or_loopback(crowd, http):
    def job():
        group = join(f"{near.ip}:29500", 0, 1)
        group.store.set("key", "value")
        group.send_obj(bytes(1 << 20), 0)
        idle(group)

    with Network(2) as (near, far):
        server = crowd.start(
            near.run, main, ["serve", "--host", "0.0.0.0", "--port", "29500", *http]
        )
        member = crowd.start(far.run, job)
        member.hear()
        ports = [9090] * bool(http) + [29500]
        assert open_to_others(server.pid) == [f"00000000:{port:04X}" for port in ports]
        assert open_to_others(member.pid) == []


@pytest.mark.parametrize("step", ["start", "stop_listening"])
def test_whoever_reached_the_private_store_as_it_started_is_cut_off(monkeypatch, step):
    def connect_first(host):
        stranger = cleanup.enter_context(contextlib.closing(LocalClient(host.endpoint)))
        stranger._socket.settimeout(DEADLINE)
        for key in range(100):
            stranger.append(key, b"planted")
        stranger._send(b"")
        strangers.append((stranger, host.endpoint))
        go_on(host)

    strangers, go_on = [], getattr(StoreHost, step)
    monkeypatch.setattr(StoreHost, step, connect_first)
    with contextlib.ExitStack() as cleanup, RendezvousServer() as server:
        ((stranger, endpoint),) = strangers
        with pytest.raises(ConnectionError):
            stranger.ping()
        assert not is_listening(endpoint.port)
        with join(server.address, 0, 1) as group:
            group.store.set("key", "honest")
            group.send_obj("honest", 0)
            assert (group.store.get("key"), group.recv_obj(0)) == (b"honest", "honest")


def test_a_forked_child_of_the_server_keeps_no_way_into_its_store(crowd):
    def connections():
        links = (Path(entry.path) for entry in os.scandir("/proc/self/fd"))
        own = {os.readlink(link) for link in links if link.is_symlink()}
        rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines()[1:])
        ends = [row[1:3] for row in rows if f"socket:[{row[9]}]" in own]
        return [pair for pair in ends if any(end.endswith(f":{port:04X}") for end in pair)]

    with RendezvousServer() as server:
        port = server._server.store._host.endpoint.port
        assert len(connections()) >= 2
        assert crowd.start(connections).result() == []


def test_a_lifeline_gets_one_data_connection_and_takes_it_along_when_it_goes():
    with RendezvousServer() as server, contextlib.ExitStack() as cleanup:
        line, first, second, orphan = (
            cleanup.enter_context(RawClient(server.address)) for _ in range(4)
        )
        assert orphan.hello_as_data_of(line) is None  # which has yet to say hello
        line.hello()
        assert first.hello_as_data_of(line)[0] == "welcome"
        assert second.hello_as_data_of(line) is None
        assert first.ask(["get", 0, 1, 0, 0, 0])[0][0] == "error"  # it is in no group
        line.socket.shutdown(socket.SHUT_RDWR)
        assert first.rest() == []


def test_an_address_that_leads_to_two_servers_is_an_error_that_says_so(monkeypatch):
    def other_server(lifeline, endpoint, *rest, open_data=joining.open_data):
        return open_data(lifeline, second._server.endpoint, *rest)

    monkeypatch.setattr(joining, "open_data", other_server)
    with RendezvousServer() as first, RendezvousServer() as second:
        error = fails(GroupTimeoutError, join, first.address, 0, 1, timeout=0.1)
    assert "several servers" in str(error)
