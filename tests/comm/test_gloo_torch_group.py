"""A communicator whose `group` is a torch Gloo group, and which so has no lifeline."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from stateless_pg import (
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousError,
)
from tests.support import DEADLINE, HOST, caught, conformance, results, tell
from tests.support.namespaces import Network


def _world(rank, size, host, port, interface="lo"):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    timeout = timedelta(seconds=DEADLINE)
    dist.init_process_group("gloo", f"tcp://{host}:{port}", timeout, size, rank)
    del os.environ["GLOO_SOCKET_IFNAME"]
    return dist.group.WORLD


def _still_works():
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == dist.get_world_size()
    dist.barrier()


def _use(rank, port, backend):
    with PyNcclCommunicator(_world(rank, 3, HOST, port), "cpu", backend=backend) as comm:
        assert comm.group is dist.group.WORLD
        conformance.the_in_place_forms_work(comm)
        conformance.split_orders_by_key_and_lets_a_rank_opt_out(comm)
        conformance.split_orders_by_key_and_lets_a_rank_opt_out(comm.split("all"))
        _still_works()
    _still_works()
    return comm.backend


@pytest.mark.parametrize(("asked", "got"), [(None, "shm"), ("gloo", "gloo")])
def test_both_cpu_backends_run_and_split_on_it(crowd, port, asked, got):
    assert results(crowd.ranks(_use, 3, port, asked)) == [got] * 3


def _across_hosts(rank, server):
    comm = PyNcclCommunicator(_world(rank, 4, server, 29500, "eth0"), "cpu")
    parts = [comm, comm.split(rank % 2), comm.split(rank // 2)]
    sums = [(part.backend, part.all_reduce(torch.tensor(rank)).item()) for part in parts]
    _still_works()
    return sums


def test_it_gets_gloo_across_hosts_and_a_part_on_one_host_gets_shm(crowd):
    with Network(2) as hosts:
        ranks = [crowd.start(hosts[r // 2].run, _across_hosts, r, hosts[0].ip) for r in range(4)]
        for rank, sums in enumerate(results(ranks)):
            assert sums == [("gloo", 6), ("gloo", 2 + rank % 2 * 2), ("shm", 1 + rank // 2 * 4)]


def _fail_in_every_way(rank, port):
    world = _world(rank, 3, HOST, port)
    comm = PyNcclCommunicator(world, "cpu", backend="gloo")
    assert type(caught(comm.all_reduce, torch.ones(1 + rank // 2)).error) is MismatchError
    _still_works()

    comm = PyNcclCommunicator(world, "cpu", backend="gloo", timeout=2)
    if rank == 0:
        error = caught(comm.recv, torch.ones(1), 2).error
        assert type(error) is GroupTimeoutError and error.ranks == [2]
    _still_works()

    os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0" if rank == 1 else "lo"
    assert type(caught(PyNcclCommunicator, world, "cpu", backend="gloo").error) is RendezvousError
    _still_works()


def test_no_failure_harms_the_callers_group(crowd, port):
    results(crowd.ranks(_fail_in_every_way, 3, port))


def _die_leaving_a_child(rank, port):
    comm = PyNcclCommunicator(_world(rank, 2, HOST, port), "cpu", backend="gloo")
    comm.all_reduce(torch.ones(1))
    if rank == 0:
        return caught(comm.all_reduce, torch.ones(1))
    if os.fork() == 0:
        time.sleep(3)
        os._exit(0)
    tell(time.monotonic())
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_death_is_seen_though_a_forked_child_lives_on(crowd, port):
    survivor, victim = crowd.ranks(_die_leaving_a_child, 2, port)
    died, outcome = victim.hear(), survivor.result()
    assert type(outcome.error) is PeerLostError and outcome.error.ranks == [1]
    assert outcome.ended - died < 1
