"""What only the Gloo backend has to get right: other hosts, its connect, and cut-off transfers."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from stateless_pg import (
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    PyNcclCommunicator,
    RendezvousError,
    StatelessProcessGroup,
)
from stateless_pg._comm.backends.gloo import connect
from stateless_pg._comm.backends.gloo.channel import Channel
from tests.support import (
    DEADLINE,
    HOST,
    await_parent,
    caught,
    conformance,
    eventually,
    holdings,
    results,
    tell,
)
from tests.support.namespaces import Network

PORT = 29500  # in a namespace of the test's own


def _listening():
    """The addresses that this process listens on."""
    rows = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, timeout=30).stdout
    return {row.split()[3] for row in rows.splitlines() if f"pid={os.getpid()}," in row}


def _across_hosts(rank, server):
    group = StatelessProcessGroup.create(
        server, PORT, rank, 3, bind_host="0.0.0.0", timeout=DEADLINE
    )
    before = _listening()
    comm = PyNcclCommunicator(group, "cpu")
    bound = [address.rpartition(":")[0] for address in _listening() - before]
    conformance.the_in_place_forms_work(comm)
    tensor = conformance.numbers(rank, 3_000_001)
    comm.broadcast(tensor, 0)  # and rank 0 exits at once
    return comm.backend, bound, torch.equal(tensor, conformance.numbers(0, 3_000_001))


def test_hosts_get_gloo_on_the_address_that_leads_to_the_others(crowd):
    with Network(2) as (near, far):
        places = [(near, HOST), (far, near.name), (near, "localhost")]
        ranks = [
            crowd.start(host.run, _across_hosts, rank, server)
            for rank, (host, server) in enumerate(places)
        ]
        assert results(ranks) == [("gloo", [host.ip], True) for host, _ in places]


def _on_interface(rank, interface):
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    group = StatelessProcessGroup.create(HOST, PORT, rank, 2, timeout=DEADLINE)
    comm = PyNcclCommunicator(group, "cpu", backend="gloo")
    return comm.all_reduce(torch.ones(1)).item(), {a.rpartition(":")[0] for a in _listening()}


def test_gloo_socket_ifname_overrides_the_address(crowd):
    with Network(1) as (host,):
        ranks = [crowd.start(host.run, _on_interface, rank, host.interface) for rank in range(2)]
        assert results(ranks) == [(2, {HOST, host.ip}), (2, {host.ip})]


@pytest.mark.ranks(3)
def test_an_interface_that_does_not_exist_is_named_on_every_rank(group):
    if group.rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
    error = caught(PyNcclCommunicator, group, "cpu", backend="gloo").error
    assert type(error) is RendezvousError and error.ranks == [1] and "nosuch0" in str(error)


def _until_it_fails(rank, server, port):
    group = StatelessProcessGroup.create(server, port, rank, 2, timeout=DEADLINE)
    before = holdings()
    comm = PyNcclCommunicator(group, "cpu")
    tensor = torch.ones(16 << 20, dtype=torch.int32)

    def for_ever():
        comm.all_reduce(tensor, op="max")
        tell(comm.backend)
        while True:
            comm.all_reduce(tensor, op="max")

    outcome = caught(for_ever)
    tensor.zero_()
    eventually(lambda: all(count <= before[name] for name, count in holdings().items()), 2)
    assert not tensor.any(), "it was written to after the call had raised"
    return outcome


@pytest.mark.parametrize("victim", [0, 1])
def test_a_peer_killed_on_another_host_in_mid_transfer_is_named(crowd, victim):
    with Network(2) as hosts:
        ranks = [
            crowd.start(host.run, _until_it_fails, rank, hosts[0].ip, PORT)
            for rank, host in enumerate(hosts)
        ]
        assert [child.hear() for child in ranks] == ["gloo"] * 2
        time.sleep(0.03)
        killed, outcome = ranks[victim].kill(), ranks[1 - victim].result()
    assert type(outcome.error) is PeerLostError and outcome.error.ranks == [victim]
    assert outcome.ended - killed < 1


def test_ctrl_c_ends_a_transfer_that_is_stuck_half_way(crowd):
    with Network(2) as hosts:
        ranks = [
            crowd.start(host.run, _until_it_fails, rank, hosts[0].ip, PORT)
            for rank, host in enumerate(hosts)
        ]
        assert [child.hear() for child in ranks] == ["gloo"] * 2
        hosts[1].unplug()
        time.sleep(0.2)
        sent, outcome = ranks[1].signal(signal.SIGINT), ranks[1].result()
    assert type(outcome.error) is KeyboardInterrupt and outcome.ended - sent < 0.2


def _die_while_receiving(rank, port):
    group = StatelessProcessGroup.create(HOST, port, rank, 2, timeout=DEADLINE)
    comm, tensor = PyNcclCommunicator(group, "cpu", backend="gloo"), torch.ones(1 << 16)
    if rank == 0:
        return caught(comm.send, tensor, 1).error
    Channel.part = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
    comm.recv(tensor, 0)


def test_a_large_send_does_not_succeed_if_its_receiver_dies(crowd, port):
    error = crowd.ranks(_die_while_receiving, 2, port)[0].result()
    assert type(error) is PeerLostError and error.ranks == [1]


def _stop_while_connecting(rank, port, victim, number, timeout):
    group = StatelessProcessGroup.create(HOST, port, rank, 3, timeout=DEADLINE)
    if rank == victim:
        get = connect._Relay.get

        def stop_once_all_are_known(relay, key):
            get(relay, f"0/{(rank + 1) % 3}")
            tell(time.monotonic())
            os.kill(os.getpid(), number)
            time.sleep(DEADLINE)  # the signal may reach another thread first

        connect._Relay.get = stop_once_all_are_known
    group.barrier()
    before = holdings()
    outcome = caught(PyNcclCommunicator, group, "cpu", backend="gloo", timeout=timeout)
    eventually(lambda: all(count <= before[name] for name, count in holdings().items()), 2)
    return outcome


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_death_ends_gloos_connect_and_leaves_nothing(crowd, port, victim):
    ranks = crowd.ranks(_stop_while_connecting, 3, port, victim, signal.SIGKILL, DEADLINE)
    died = ranks.pop(victim).hear()
    for outcome in results(ranks):
        assert type(outcome.error) is PeerLostError and outcome.error.ranks == [victim]
        assert outcome.ended - died < 1


def test_the_deadline_ends_gloos_connect_and_leaves_nothing(crowd, port):
    ranks = crowd.ranks(_stop_while_connecting, 3, port, 1, signal.SIGSTOP, 1.5)
    for outcome in results(ranks[::2]):
        assert type(outcome.error) is GroupTimeoutError and outcome.seconds < 2.5


@pytest.mark.ranks(3)
def test_results_have_the_same_bits_as_on_shared_memory(group):
    shm, gloo = (PyNcclCommunicator(group, "cpu", backend=name) for name in ("shm", "gloo"))
    generator = torch.Generator().manual_seed(group.rank)
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn):
        for op, count in (("sum", 2_200_001), ("avg", 70_001), ("prod", 999)):
            given = torch.randn(count, generator=generator).to(dtype)
            both = [comm.outplace_all_reduce(given, op=op) for comm in (shm, gloo)]
            assert torch.equal(*(each.view(torch.uint8) for each in both)), (dtype, op)


@pytest.mark.ranks(3)
def test_every_step_is_right_over_several_rounds(group):
    comm, rank, count = PyNcclCommunicator(group, "cpu", backend="gloo"), group.rank, 800_001
    given, total = conformance.numbers(rank, 3, count), conformance.total(comm, 3, count)
    share, whole = torch.empty_like(given[0]), torch.empty_like(given)
    comm.reduce_scatter(share, given)
    assert torch.equal(share, total[rank])
    comm.all_gather(whole, share)
    assert torch.equal(whole, total)
    comm.reduce(given, given, 1)
    comm.broadcast(given, 1)
    assert torch.equal(given, total)


@pytest.mark.ranks(3)
def test_a_group_progresses_in_whatever_order_its_peers_come(group):
    comm, tensors = PyNcclCommunicator(group, "cpu", backend="gloo"), torch.ones(3, 100_000)
    tensors *= group.rank
    if group.rank == 0:
        with comm.grouped():
            comm.all_reduce(tensors[0])
            comm.recv(tensors[2], 2)
            comm.recv(tensors[1], 1)
        assert tensors.unique(dim=1).view(-1).tolist() == [3, 1, 2]
        return
    if group.rank == 1:
        comm.send(tensors[1], 0)
    comm.send(tensors[1, :1], 2) if group.rank == 1 else comm.recv(tensors[1, :1], 1)
    if group.rank == 2:
        comm.send(tensors[2], 0)
    comm.all_reduce(tensors[0])


@pytest.mark.ranks(3)
def test_a_mismatch_does_not_wait_for_a_late_rank(group):
    comm = PyNcclCommunicator(group.subgroup([0, 1, 2]), "cpu", backend="gloo")
    if group.rank < 2:
        outcome = caught(comm.all_reduce, torch.ones(1 + group.rank))
        assert type(outcome.error) is MismatchError and outcome.seconds < 2
    group.barrier()


def _leave_without_a_word(rank, port):
    group = StatelessProcessGroup.create(HOST, port, rank, 3, timeout=DEADLINE)
    comm, tensor = PyNcclCommunicator(group, "cpu", backend="gloo"), torch.full((1 << 21,), rank)
    comm.broadcast(tensor, 0)
    if rank == 0:
        os._exit(0)
    tell(tensor.any().item())
    await_parent()


def test_a_call_completes_everywhere_though_rank_0_then_dies(crowd, port):
    ranks = crowd.ranks(_leave_without_a_word, 3, port)
    assert [child.hear() for child in ranks[1:]] == [False, False]


EXIT_IN_A_CALL = """
import threading, time, torch
from stateless_pg import PyNcclCommunicator, RendezvousServer, StatelessProcessGroup

server, comms, ready = RendezvousServer(), [], threading.Barrier(3)

def rank_main(rank):
    group = StatelessProcessGroup.join(server.address, "g", 2, rank)
    comms.append(comm := PyNcclCommunicator(group, "cpu", backend="gloo"))
    assert comm.all_reduce(torch.ones(1)).item() == 2
    ready.wait()
    try:
        rank and comm.all_reduce(torch.ones(1))
    except RuntimeError:
        pass

for rank in range(2):
    threading.Thread(target=rank_main, args=(rank,), daemon=True).start()
ready.wait()
time.sleep(0.1)
"""


def test_the_interpreter_exits_in_silence_beneath_a_pending_call():
    command = [sys.executable, "-c", EXIT_IN_A_CALL]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    said = [line for line in done.stdout.splitlines() if not line.startswith("[Gloo] Rank")]
    assert (done.returncode, said, done.stderr) == (0, [], "")


@pytest.mark.ranks(2)
def test_gloos_threads_give_way_when_they_wake_and_the_callers_do_not(group):
    before = set(os.listdir("/proc/self/task"))
    with PyNcclCommunicator(group, "cpu", backend="gloo") as comm:
        comm.barrier()
        policies = [
            os.sched_getscheduler(int(t)) for t in set(os.listdir("/proc/self/task")) - before
        ]
        assert policies.count(os.SCHED_BATCH) >= 2  # the worker, and the event loop
        assert os.sched_getscheduler(0) == os.SCHED_OTHER
