"""Shared memory within hosts and Gloo between them. tests/faults runs its suites on it too."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from stateless_pg import (
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    PyNcclCommunicator,
    StatelessProcessGroup,
)
from stateless_pg._comm.backends.gloo import backend, by_hosts
from stateless_pg._comm.backends.gloo.neighbours import Neighbours
from stateless_pg.integrations.torch_distributed import to_process_group
from stateless_pg.weights import recv_weights_into, send_weights
from tests.support import (
    DEADLINE,
    HOST,
    caught,
    conformance,
    conformance_async,
    eventually,
    holdings,
    results,
    tell,
)
from tests.support.mixed import LAYOUTS, communicator, connect
from tests.support.namespaces import Network

long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support")


# The parts of a split would be on one host.
CHECKS = [check for check in conformance.CHECKS if not check.__name__.startswith("split_")]
SWEEPS = [check for check in CHECKS if check.__name__.startswith(("every_dtype", "collectives_"))]
PARTS = {
    "brief": [check for check in CHECKS if check not in SWEEPS],
    "asynchronous": conformance_async.CHECKS,
    **{check.__name__: [check] for check in SWEEPS},
}


def conforms(comm, part):
    with comm:
        assert comm.backend == "gloo" and comm._backend._neighbours
        for check in PARTS[part]:
            check(comm)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("lifeline", [True, pytest.param(False, marks=long)])
@pytest.mark.parametrize("part", [pytest.param("brief", marks=long), "asynchronous"])
def test_it_conforms(group, lifeline, part):
    conforms(communicator(group if lifeline else to_process_group(group, "gloo"), "mixed"), part)


@long
@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["mixed, 0 alone", "mixed, dealt"])
@pytest.mark.parametrize("part", PARTS)
def test_it_conforms_on_three_hosts_and_out_of_order(group, layout, part):
    conforms(communicator(group, layout), part)


@pytest.mark.ranks(5)
@pytest.mark.parametrize(
    "layout", ["mixed, 0 alone", *(pytest.param(x, marks=long) for x in ("mixed", "mixed, dealt"))]
)
def test_results_have_the_same_bits_as_on_one_host(group, layout):
    by_hosts.PIECE_BYTES = 4096  # so that every buffer is used again several times
    comms = communicator(group, "shm"), communicator(group, layout)
    generator = torch.Generator().manual_seed(group.rank)
    floats = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.float8_e4m3fn
    cases = [(dtype, op) for dtype in floats for op in ("sum", "avg")]
    cases += [(torch.bfloat16, "prod"), (torch.float16, "max"), (torch.int32, "avg")]
    for root, (dtype, op) in enumerate([*cases, (torch.complex32, "avg")]):
        share = 60_000 // 5 // dtype.itemsize + 1
        given = torch.randn(5 * share, generator=generator).mul(99).to(dtype)
        seen = []
        for comm in comms:
            whole, rooted, part = given.clone(), given.clone(), given.clone()
            comm.all_reduce(whole, op=op)
            comm.reduce(rooted, rooted, root % 5, op)
            comm.reduce_scatter(part.view(5, -1)[group.rank], part, op)
            seen.append(torch.cat([each.view(torch.uint8) for each in (whole, rooted, part)]))
        assert torch.equal(*seen), (dtype, op)


def _bytes_on_the_link(rank, server):
    def counted():
        counts = Path("/proc/self/net/dev").read_text().split("eth0:")[1].split()
        return int(counts[0]) + int(counts[8])

    group = StatelessProcessGroup.create(server, 29500, rank, 4, timeout=DEADLINE)
    comm, tensor, seen = PyNcclCommunicator(group, "cpu"), torch.ones(1 << 20), []
    for call in (
        lambda: comm.all_reduce(tensor),
        lambda: comm.broadcast(tensor, 3),
        lambda: comm.all_gather(tensor, tensor.view(4, -1)[rank]),
    ):
        before = counted()
        comm.barrier()
        call()
        comm.barrier()
        seen.append(round((counted() - before) / tensor.nbytes, 1))
    return seen, tensor.unique().tolist()


def test_it_is_chosen_across_hosts_and_a_byte_crosses_to_a_host_once(crowd):
    with Network(2) as hosts:
        server = hosts[0].ip
        ranks = [crowd.start(hosts[r // 2].run, _bytes_on_the_link, r, server) for r in range(4)]
        assert results(ranks) == [([2, 1, 1], [4])] * 4


def _die_in(rank, port, victim, method, number, timeout):
    if rank == victim:

        def die(*_):
            tell(time.monotonic())
            os.kill(os.getpid(), number)
            time.sleep(DEADLINE)  # the signal may reach another thread first

        setattr(Neighbours, method, die)
    group = StatelessProcessGroup.create(HOST, port, rank, 4, timeout=DEADLINE)
    before, tensor = holdings(), torch.ones(1 << 20)

    def work():
        comm = communicator(group, "mixed")
        comm._backend.seconds = timeout
        comm.all_reduce(tensor)

    outcome = caught(work)
    tensor.zero_()
    eventually(lambda: all(count <= before[name] for name, count in holdings().items()), 2)
    assert not tensor.any(), "it was written to after the call had raised"
    return outcome


@pytest.mark.parametrize("victim", [pytest.param(2, marks=long), 3])
@pytest.mark.parametrize("method", ["connect", pytest.param("reduce", marks=long), "broadcast"])
def test_a_death_half_way_is_named_on_both_hosts_and_leaves_nothing(crowd, port, victim, method):
    ranks = crowd.ranks(_die_in, 4, port, victim, method, signal.SIGKILL, DEADLINE)
    died = ranks.pop(victim).hear()
    for outcome in results(ranks):
        assert type(outcome.error) is PeerLostError and outcome.error.ranks == [victim]
        assert outcome.ended - died < 1


@pytest.mark.ranks(3)
@pytest.mark.parametrize("late", [0, pytest.param(1, marks=long)], ids=["prompt", "held up"])
def test_an_abort_stops_a_rank_that_never_has_to_wait_and_leaves_nothing(group, late):
    """With no lifeline, rank 1's leader hears nothing, and goes on with the pieces."""
    by_hosts.PIECE_BYTES, backend._STOP_SECONDS = 4096, 0.1 if late else DEADLINE
    theirs = to_process_group(group, "gloo")
    mappings, comm = holdings()["shared mappings"], communicator(theirs, "mixed")
    neighbours, passed_on = comm._backend._neighbours, []
    broadcast = neighbours.broadcast

    def once_the_leader_has_come(*arguments):
        if len(passed_on) == 2:
            threading.Thread(target=comm.abort).start()
            eventually(lambda: neighbours._stopped)
            time.sleep(late)
        time.sleep(0.02)
        passed_on.append(broadcast(*arguments))

    if group.rank == 1:
        neighbours.broadcast = once_the_leader_has_come
    caught(comm.broadcast, torch.ones(1 << 15), 2)
    eventually(lambda: holdings()["shared mappings"] == mappings)
    assert len(passed_on) <= 2


@long
def test_a_rank_that_freezes_half_way_gives_a_timeout_and_leaves_nothing(crowd, port):
    ranks = crowd.ranks(_die_in, 4, port, 3, "broadcast", signal.SIGSTOP, 0.5)
    froze = ranks.pop().hear()
    for outcome in results(ranks):
        assert type(outcome.error) is GroupTimeoutError and outcome.ended - froze < 1.5


@pytest.mark.ranks(4)
@pytest.mark.parametrize("pair", [(0, 2), (2, 3)], ids=["leaders", "neighbours"])
def test_a_mismatch_names_the_groups_ranks_and_waits_for_no_late_one(group, pair):
    comm = communicator(group.subgroup(range(4)), "mixed")
    if group.rank in pair:
        outcome = caught(comm.all_reduce, torch.ones(1 + group.rank))
        assert type(outcome.error) is MismatchError and outcome.error.ranks == list(pair)
        for rank in pair:
            assert f"rank {rank} called all_reduce(count={1 + rank}," in str(outcome.error)
    group.barrier()


@long
@pytest.mark.ranks(4)
@pytest.mark.parametrize("src", [0, 3])
def test_receivers_of_weights_wait_for_their_sender_beyond_the_timeout(group, src):
    comm, weights = communicator(group, "mixed"), {"w": torch.full((99,), float(group.rank))}
    comm._backend.seconds = 0.5
    group.barrier()
    if group.rank == src:
        time.sleep(1)
        send_weights(comm, weights)
    else:
        recv_weights_into(comm, weights, src)
    assert weights["w"].unique().tolist() == [src]


def _leave_without_a_word(rank, port, layout, leaver):
    comm, tensor = connect(rank, 4, port, layout), torch.ones(1 << 20)
    comm.all_reduce(tensor)
    if rank == leaver:
        os._exit(0)
    tell(tensor.unique().tolist())
    time.sleep(DEADLINE)


@pytest.mark.parametrize("leaver", [0, 3])
@pytest.mark.parametrize("layout", [pytest.param(name, marks=long) for name in LAYOUTS])
def test_a_call_completes_everywhere_though_a_rank_then_dies(crowd, port, layout, leaver):
    ranks = crowd.ranks(_leave_without_a_word, 4, port, layout, leaver)
    del ranks[leaver]
    assert [child.hear() for child in ranks] == [[4]] * 3
