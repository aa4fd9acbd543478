"""Faults between hosts: a cut link, a frozen member and a frozen server."""

import math
import time
from pathlib import Path

import pytest

from stateless_pg import GroupTimeoutError, PeerLostError, StatelessProcessGroup
from tests.support import caught, eventually, results, tell
from tests.support.groups import create, expect, freeze, idle, join, serve, status
from tests.support.namespaces import Network

KEEPALIVE = 5


@pytest.fixture
def hosts(monkeypatch):
    monkeypatch.setenv("STATELESS_PG_KEEPALIVE", str(KEEPALIVE))
    with Network(3) as made:
        yield made


def test_local_ranks_count_the_members_on_each_host(crowd, hosts):
    def job(rank):
        group = StatelessProcessGroup.create(hosts[0].name, 29500, rank, 5, timeout=30)
        turned = group.subgroup([4, 3, 2, 1, 0])
        return group.all_gather_obj((group.local_rank, turned.local_rank))

    ranks = [crowd.start(hosts[at].run, job, rank) for rank, at in enumerate([0, 1, 0, 1, 1])]
    assert results(ranks) == [[(0, 1), (0, 2), (1, 0), (1, 1), (2, 0)]] * 5


def test_a_cut_link_is_a_lost_peer_on_both_sides_and_the_rest_go_on(crowd, hosts):
    def job(rank):
        group = join(address, rank, 3)
        if rank == 2:
            idle(group)
        outcome = caught(group.all_gather_obj, bytes(8 << 20), timeout=math.inf)
        return outcome, group.shrink().parent_ranks if rank < 2 else None

    address = crowd.start(hosts[0].run, serve, hosts[0].ip).hear()
    ranks = [crowd.start(host.run, job, rank) for rank, host in enumerate(hosts)]
    ranks[2].hear()
    cut = time.monotonic()
    hosts[2].unplug()
    ranks[2].resume()
    for rank, (outcome, survivors) in enumerate(results(ranks)):
        expect(outcome, PeerLostError, [2] if rank < 2 else [], "stopped answering")
        assert outcome.ended - cut < KEEPALIVE
        assert survivors == ([0, 1] if rank < 2 else None)


def test_a_vanished_host_is_named_in_time_even_by_a_call_made_at_the_worst_moment(crowd, hosts):
    def job(rank):
        group = StatelessProcessGroup.create(hosts[0].ip, 29500, rank, 4, timeout=math.inf)
        idle(group)
        return caught(group.shrink if rank == 3 else group.barrier)

    ranks = [crowd.start(hosts[min(rank, 2)].run, job, rank) for rank in range(4)]
    [each.hear() for each in ranks]
    _, early, late, connecting = ranks
    cut = time.monotonic()
    hosts[0].unplug()
    early.resume()
    connecting.resume()
    time.sleep(1.8)  # sending restarts the kernel's count of the silence, which is nearly up
    late.resume()
    for outcome in results(ranks[1:]):
        expect(outcome, PeerLostError, [0])
        assert outcome.ended - cut < KEEPALIVE


@pytest.mark.parametrize("frozen", ["member", "server"])
def test_a_frozen_process_on_another_host_is_a_timeout_not_a_loss(crowd, hosts, frozen):
    def job(rank):
        group = join(address, rank, 2)
        idle(group)
        return caught(group.all_gather_obj, rank, timeout=2.5)  # outlasts the keepalive's probes

    server = crowd.start(hosts[0].run, serve, hosts[0].ip)
    address = server.hear()
    waiter, other = [crowd.start(hosts[1 + rank].run, job, rank) for rank in range(2)]
    waiter.hear(), other.hear()
    freeze(server if frozen == "server" else other)
    waiter.resume()
    outcome = waiter.result()
    expect(outcome, GroupTimeoutError, [1] if frozen == "member" else [])
    assert 2.5 <= outcome.seconds < 3.5


def test_the_server_probes_both_connections_so_that_a_vanished_members_are_freed(port):
    def timers():
        rows = map(str.split, Path("/proc/self/net/tcp").read_text().splitlines()[1:])
        return [row[5][:2] for row in rows if row[3] == "01" and row[1].endswith(f":{port:04X}")]

    with create(port, 0, 1):
        eventually(lambda: timers() == ["02"] * 2)  # the kernel's number for a keepalive timer


@pytest.mark.parametrize("call", ["barrier", "broadcast_obj"])
@pytest.mark.chooses_its_path
def test_an_answer_that_the_network_lost_outlasts_the_hosts_exit(crowd, hosts, call):
    def job(rank):
        group = StatelessProcessGroup.create(hosts[0].ip, 29500, rank, 2, timeout=30)
        if rank == 0:
            eventually(lambda: status(group.address)[0]["missing"])
            idle(group)
        tell(group.barrier() if call == "barrier" else group.broadcast_obj(rank or "hi", 0))

    host, reader = [crowd.start(hosts[rank].run, job, rank) for rank in range(2)]
    host.hear()
    hosts[1].unplug()
    host.resume()
    sent = host.hear()
    time.sleep(0.2)
    # Had it gone, whatever the reader said next would draw a reset that discards the answer.
    assert host.process.is_alive()
    hosts[1].plug_in()
    assert reader.hear() == sent and results([host, reader]) == [None, None]
