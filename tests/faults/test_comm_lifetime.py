"""Starting, leaving, forking and dropping a communicator."""

import contextlib
import gc
import os
import signal
import threading
import time
import weakref

import pytest
import torch

from stateless_pg import (
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    StatelessProcessGroup,
)
from stateless_pg._comm.backends.gloo.backend import GlooBackend
from stateless_pg._comm.backends.shm import ShmBackend
from tests.support import HOST, await_parent, caught, eventually, holdings, results, tell
from tests.support.mixed import CPU_BACKENDS, communicator, connect

pytestmark = pytest.mark.parametrize("backend", CPU_BACKENDS)


def _stop_before_init(rank, port, backend, victim, number):
    group = StatelessProcessGroup.create(HOST, port, rank, 3)
    if rank == victim:

        def stop(*_):
            tell(time.monotonic())
            os.kill(os.getpid(), number)

        ShmBackend.connect_by_id = GlooBackend.connect = stop
    group.barrier()
    before = holdings()
    outcome = caught(communicator, group, backend, timeout=2)
    eventually(lambda: all(count <= before[name] for name, count in holdings().items()))
    return outcome


@pytest.mark.parametrize("victim", [0, 2])
def test_a_death_between_the_id_and_init_leaves_nothing_running(crowd, port, backend, victim):
    ranks = crowd.ranks(_stop_before_init, 3, port, backend, victim, signal.SIGKILL)
    died = ranks.pop(victim).hear()
    for outcome in results(ranks):
        assert type(outcome.error) is PeerLostError and outcome.error.ranks == [victim]
        assert outcome.ended - died < 1


def test_a_rank_that_freezes_before_init_gives_a_timeout(crowd, port, backend):
    ranks = crowd.ranks(_stop_before_init, 3, port, backend, 2, signal.SIGSTOP)
    for outcome in results(ranks[:2]):
        assert type(outcome.error) is GroupTimeoutError and outcome.seconds < 3
        assert 2 in outcome.error.ranks


def _exit_after(rank, port, backend, count):
    comm = connect(rank, 3, port, backend)
    tensor = torch.full((count,), float(rank))
    time.sleep(0.1 * rank)
    comm.broadcast(tensor, 0)
    return tensor.unique().tolist()


@pytest.mark.parametrize("count", [1, 1 << 22])
def test_every_rank_has_the_value_though_rank_0_exits_at_once(crowd, port, backend, count):
    assert results(crowd.ranks(_exit_after, 3, port, backend, count)) == [[0.0]] * 3


def _without_rank_2(rank, port, backend):
    comm = connect(rank, 3, port, backend)
    if rank == 2:
        return None
    await_parent()
    tensor = torch.tensor([rank + 5])
    time.sleep(0.2 * rank)
    comm.send(tensor, 0) if rank else comm.recv(tensor, 1)
    comm.synchronize()
    tell()
    await_parent()
    return tensor.item(), caught(comm.all_reduce, tensor).error.ranks


def test_a_normal_exit_fails_only_the_calls_that_need_that_rank(crowd, port, backend):
    ranks = crowd.ranks(_without_rank_2, 3, port, backend)
    ranks.pop().result()
    for child in ranks:
        child.resume()
    for child in ranks:
        child.hear()
    for child in ranks:
        child.resume()
    assert results(ranks) == [(6, [2])] * 2


def _destroy_alone(rank, port, backend):
    comm = connect(rank, 2, port, backend)
    comm.all_reduce(torch.ones(1))
    tell()
    await_parent()
    began = time.monotonic()
    comm.destroy()
    comm.destroy()
    return time.monotonic() - began, caught(comm.all_reduce, torch.ones(1)).error


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("gone", [0, 1])
def test_destroy_does_not_wait_for_a_peer_that_has_gone(crowd, port, backend, gone, number):
    ranks = crowd.ranks(_destroy_alone, 2, port, backend)
    for child in ranks:
        child.hear()
    ranks[gone].signal(number)
    ranks[1 - gone].resume()
    seconds, error = ranks[1 - gone].result()
    assert seconds < 1 and type(error) is ClosedError


def _fork_a_child(rank, port, backend):
    comm = connect(rank, 2, port, backend)
    if rank:
        if (pid := os.fork()) == 0:
            error = caught(comm.all_reduce, torch.ones(1)).error
            comm.abort()
            comm.destroy()
            del comm
            gc.collect()
            os._exit(type(error) is not ClosedError)
        assert os.waitpid(pid, 0)[1] == 0
    assert comm.all_reduce(torch.ones(1)).item() == 2
    if rank == 0:
        return caught(comm.all_reduce, torch.ones(1))
    if os.fork() == 0:
        time.sleep(3)
        os._exit(0)
    tell(time.monotonic())
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_forked_child_neither_harms_its_parent_nor_hides_its_death(crowd, port, backend):
    survivor, parent = crowd.ranks(_fork_a_child, 2, port, backend)
    died, outcome = parent.hear(), survivor.result()
    assert type(outcome.error) is PeerLostError and outcome.ended - died < 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("end", ["destroy", "abort", "close", "drop"])
def test_nothing_is_left_however_it_ends(group, backend, end):
    def round_trip():
        comm = communicator(group.subgroup([0, 1]), backend)
        assert comm.all_reduce(torch.ones(1 << 18))[-1] == 2  # it alone keeps its group alive
        group.barrier()
        if end != "drop":
            getattr(comm.group if end == "close" else comm, end)()

    gc.disable()
    before = holdings()
    for _ in range(10):
        round_trip()
    eventually(lambda: holdings() == before)


@pytest.mark.ranks(2)
def test_one_that_has_failed_is_freed_as_soon_as_it_is_dropped(group, backend):
    gc.disable()
    comm = communicator(group.subgroup([0, 1]), backend)
    tensor = comm.all_reduce(torch.ones(4))
    group.barrier()
    with contextlib.suppress(MismatchError):
        comm.all_reduce(tensor, op=["sum", "max"][group.rank])
        pytest.fail("the calls differ")
    references = [weakref.ref(each) for each in (comm, comm.group, tensor)]
    del comm, tensor
    eventually(lambda: all(reference() is None for reference in references))


def test_ranks_may_be_threads(crowd, port, backend):
    def in_threads():
        totals = []

        def rank_main(rank):
            with connect(rank, 3, port, backend) as comm:
                totals.append(comm.all_reduce(torch.tensor([rank + 1])).item())

        threads = [threading.Thread(target=rank_main, args=(rank,)) for rank in range(3)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return totals

    assert crowd.start(in_threads).result() == [6, 6, 6]
