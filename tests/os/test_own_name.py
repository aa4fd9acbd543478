"""Rank 0's own name may be published late, or stand for loopback on its host alone."""

import os
import socket
import time
from pathlib import Path

import pytest
from torch.distributed import FileStore

from stateless_pg import RendezvousError, RendezvousServer, StatelessProcessGroup
from tests.support import DEADLINE, HOST, caught, results
from tests.support.groups import expect, listeners
from tests.support.namespaces import Network, _mount_over


def test_a_name_that_is_published_late_is_waited_for(crowd, port):
    def job(rank):
        real, published = socket.getaddrinfo, time.monotonic() + 0.5

        def late(host, *rest, flags=0, **options):
            if host == "pod-0" and (flags or time.monotonic() < published):
                raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
            return real(HOST, *rest, flags=flags, **options)

        socket.getaddrinfo = late
        group = StatelessProcessGroup.create("pod-0", port, rank, 2, timeout=DEADLINE)
        return group.all_gather_obj(rank)

    assert results(crowd.ranks(job, 2)) == [[0, 1]] * 2


@pytest.fixture
def hosts(tmp_path):
    """Two hosts. On the first, `as_on_debian` makes its own name loopback."""
    names = ["127.0.0.1 localhost", "127.0.1.1 host0"]
    names += [f"::ffff:{ip} mapped" for ip in ("127.0.0.1", "127.0.1.1", "10.77.0.1", "10.77.0.2")]
    Path(tmp_path, "hosts").write_text("\n".join(names) + "\n")
    with Network(2) as made:
        yield made


def as_on_debian(folder, function, *args):
    _mount_over("/etc/hosts", str(folder / "hosts"))
    return function(*args)


def create(rank, **options):
    group = StatelessProcessGroup.create("host0", 29500, rank, 2, timeout=DEADLINE, **options)
    return group.all_gather_obj({ip for ip, _ in listeners()})[0]


def test_an_own_name_that_is_loopback_fails_at_once_with_a_remedy_that_works(
    crowd, hosts, tmp_path
):
    def first():
        for outcome in (caught(create, 0), caught(RendezvousServer, "host0")):
            expect(outcome, RendezvousError, None, "127.0.1.1", "bind_host")
        assert not listeners()
        return create(0, bind_host=hosts[0].ip)

    ranks = [crowd.start(hosts[0].run, as_on_debian, tmp_path, first)]
    ranks.append(crowd.start(hosts[1].run, create, 1))
    assert results(ranks) == [{hosts[0].ip}] * 2


def test_it_is_used_where_the_launcher_has_put_every_rank_on_this_host(crowd, hosts, tmp_path):
    def job(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="host0", MASTER_PORT="29500")
        group = StatelessProcessGroup.from_env(timeout=DEADLINE)
        return group.all_gather_obj({ip for ip, _ in listeners()})[0]

    ranks = [crowd.start(hosts[0].run, as_on_debian, tmp_path, job, rank) for rank in (0, 1)]
    assert results(ranks) == [{"127.0.1.1"}] * 2


def test_over_a_store_a_rank_on_another_host_is_told_at_once(crowd, hosts, tmp_path):
    def job(rank):
        return caught(StatelessProcessGroup, rank, 2, FileStore(str(tmp_path / "store")))

    crowd.start(hosts[0].run, as_on_debian, tmp_path, job, 0)
    expect(crowd.start(hosts[1].run, job, 1).result(), RendezvousError, [0], "bind_host")
