"""Whatever becomes of its peers, a tensor call ends in time and says why."""

import os
import pickle
import signal
import threading
import time

import pytest
import torch

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
)
from stateless_pg._core.deadline import GRACE, LEAST_GRACE
from tests.support import DEADLINE, await_parent, caught, results, tell
from tests.support.mixed import CPU_BACKENDS, communicator, connect

pytestmark = pytest.mark.parametrize("backend", CPU_BACKENDS)

CALLS = {
    "all_reduce": lambda comm, peer: comm.all_reduce(torch.ones(4)),
    "large broadcast": lambda comm, peer: comm.broadcast(torch.ones(1 << 21), comm.world_size - 1),
    "all_to_all": lambda comm, peer: comm.all_to_all(torch.ones(12), torch.ones(12)),
    "send": lambda comm, peer: comm.send(torch.ones(1 << 23), peer),
    "recv": lambda comm, peer: comm.recv(torch.ones(4), peer),
}


def _wait_for(rank, size, port, backend, idle, call, timeout=DEADLINE):
    """Ranks in `idle` do what the parent says. The others wait for them."""
    comm = connect(rank, size, port, backend, timeout)
    tell()
    if rank in idle:
        exec(await_parent(), {"comm": comm})
        return await_parent()
    await_parent()
    outcome = caught(CALLS[call], comm, idle[0])
    return outcome, caught(comm.all_reduce, torch.ones(1)).error, caught(comm.group.barrier).error


def start(crowd, size, port, backend, idle, call="all_reduce", timeout=DEADLINE):
    ranks = crowd.ranks(_wait_for, size, size, port, backend, idle, call, timeout)
    for child in ranks:
        child.hear()
    waiters = [child for rank, child in enumerate(ranks) if rank not in idle]
    for child in waiters:
        child.resume()
    time.sleep(0.15)  # most likely asleep by now, though nothing depends on it
    return ranks, waiters


def expect(waiters, kind, ranks, since=None):
    """The call fails so, and later calls on the communicator and on its group do too."""
    outcomes = results(waiters)
    for outcome, *later in outcomes:
        for error in (outcome.error, *later):
            assert type(error) is kind and error.ranks == ranks, repr(error)
        assert since is None or outcome.ended - since < 1
    return [outcome for outcome, *_ in outcomes]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_peer_is_named_within_a_second(crowd, port, backend, victim, call):
    ranks, waiters = start(crowd, 3, port, backend, [victim], call)
    expect(waiters, PeerLostError, [victim], ranks[victim].kill())


@pytest.mark.parametrize("act", ["comm.destroy()", "comm.group.close()", "import os; os._exit(0)"])
def test_a_peer_that_leaves_while_it_is_needed_is_named(crowd, port, backend, act):
    ranks, waiters = start(crowd, 3, port, backend, [1])
    began = time.monotonic()
    ranks[1].resume(act)
    expect(waiters, PeerLostError, [1], began)


RAISE_IN = "try:\n with {}: raise KeyError('no such layer')\nexcept KeyError: pass"


@pytest.mark.parametrize(
    "act",
    [
        "comm.abort('no such layer')",
        "comm.group.abort('no such layer')",
        RAISE_IN.format("comm"),
        RAISE_IN.format("comm.group"),
    ],
    ids=["comm.abort", "group.abort", "with comm", "with group"],
)
@pytest.mark.parametrize("receiver", [0, 1])
def test_a_sender_gets_the_reason_of_a_receiver_that_gave_up(crowd, port, backend, receiver, act):
    ranks, waiters = start(crowd, 3, port, backend, [receiver], "large broadcast")
    began = time.monotonic()
    ranks[receiver].resume(act)
    for outcome in expect(waiters, AbortedError, [receiver], began):
        assert outcome.error.rank == receiver and "no such layer" in outcome.error.reason
        assert str(pickle.loads(pickle.dumps(outcome.error))) == str(outcome.error)


def test_late_ranks_are_named_at_the_timeout(crowd, port, backend):
    _, waiters = start(crowd, 4, port, backend, [2, 3], timeout=1)
    outcomes = expect(waiters, GroupTimeoutError, [2, 3])
    assert 1 <= max(o.ended for o in outcomes) - min(o.began for o in outcomes) < 2
    assert "all_reduce" in str(outcomes[0].error) and "ranks 2 and 3" in str(outcomes[0].error)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_is_named_at_the_timeout(crowd, port, backend, frozen):
    ranks, waiters = start(crowd, 2, port, backend, [frozen], timeout=1)
    ranks[frozen].signal(signal.SIGSTOP)
    (outcome,) = expect(waiters, GroupTimeoutError, [frozen])
    assert 1 <= outcome.seconds < 2


def _time_left_to_a_frozen_server(rank, port, backend):
    comm, allowed = connect(rank, 2, port, backend, timeout=0.2), []
    monitor = comm._backend.monitor
    await_cause = monitor.await_cause
    monitor.await_cause = lambda seconds: allowed.append(seconds) or await_cause(seconds)
    tell()
    await_parent()
    return type(caught(comm.all_reduce, torch.ones(1)).error), sum(allowed)


def test_a_frozen_server_is_given_one_grace_in_all(crowd, port, backend):
    host, waiter = crowd.ranks(_time_left_to_a_frozen_server, 2, port, backend)
    host.hear(), waiter.hear()
    host.signal(signal.SIGSTOP)
    waiter.resume()
    kind, seconds = waiter.result()
    assert kind is GroupTimeoutError and LEAST_GRACE <= seconds <= GRACE


def test_ctrl_c_ends_the_wait_and_the_peers_are_told(crowd, port, backend):
    ranks, _ = start(crowd, 3, port, backend, [2])
    sent = ranks[1].signal(signal.SIGINT)
    outcome, later, _ = ranks[1].result()
    assert type(outcome.error) is KeyboardInterrupt and outcome.ended - sent < 0.2
    assert type(later) is AbortedError
    (told,) = expect(ranks[:1], AbortedError, [1], sent)
    assert told.error.reason == "KeyboardInterrupt"


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("act", "kind"), [("abort", AbortedError), ("destroy", ClosedError), ("close", ClosedError)]
)
def test_another_thread_can_end_a_pending_call(group, backend, act, kind):
    sub = group.subgroup([0, 1])
    comm = communicator(sub, backend)
    if group.rank == 0:
        threading.Timer(0.2, sub.close if act == "close" else getattr(comm, act)).start()
        outcome = caught(comm.all_reduce, torch.ones(1))
        assert type(outcome.error) is kind and outcome.seconds < 1.2
    group.barrier()


@pytest.mark.ranks(2)
def test_a_signal_handler_can_close_the_group_beneath_a_pending_call(group, backend):
    sub = group.subgroup([0, 1])
    comm = communicator(sub, backend)
    if group.rank == 0:
        signal.signal(signal.SIGUSR1, lambda *_: sub.close())
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
        assert type(caught(comm.all_reduce, torch.ones(1)).error) is ClosedError
    group.barrier()


@pytest.mark.ranks(2)
def test_waiting_for_a_late_peer_uses_no_cpu_and_lets_other_threads_run(group, backend):
    comm = communicator(group, backend)
    if group.rank:
        time.sleep(1)
        group.recv_obj(0)
    else:
        threading.Timer(0.1, group.send_obj, (None, 1)).start()
    began = time.process_time()
    assert comm.all_reduce(torch.ones(1)).item() == 2
    assert time.process_time() - began < 0.1


DISAGREEMENTS = {
    "dtype": (
        lambda comm, t, odd: comm.all_reduce(t.view(torch.float16)[:4] if odd else t[:4]),
        ["dtype=float16", "dtype=float32"],
    ),
    "dtypes that NCCL lacks": (
        lambda comm, t, odd: comm.broadcast(t.view(torch.int16 if odd else torch.bool), 0),
        ["int16", "bool"],
    ),
    "count": (lambda comm, t, odd: comm.all_reduce(t if odd else t[:4]), ["=600000", "count=4"]),
    "empty": (lambda comm, t, odd: comm.all_reduce(t[: 4 * odd]), ["count=0", "count=4"]),
    "op": (lambda comm, t, odd: comm.all_reduce(t, op=("sum", "max")[odd]), ["op=sum", "op=max"]),
    "root": (lambda comm, t, odd: comm.broadcast(t, int(odd)), ["=0", "=1"]),
    "operation": (
        lambda comm, t, odd: comm.all_to_all(t[:3], t[3:6]) if odd else comm.all_reduce(t),
        ["all_to_all", "all_reduce"],
    ),
    "sizes": (
        lambda comm, t, odd: (
            comm.gather(t[:4], t[9:10], [1, 1, 1 + (comm.rank < 2)])
            if comm.rank < 2
            else comm.gather(None, t[9:10], [1, 1, 1])
        ),
        ["[1, 1, 2]", "[1, 1, 1]"],
    ),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_ranks_that_disagree_all_see_both_calls(group, backend, what):
    call, words = DISAGREEMENTS[what]
    comm = communicator(group, backend)
    tensor = torch.arange(600_000.0) + group.rank
    error = caught(call, comm, tensor, group.rank == 2).error
    assert type(error) is MismatchError and all(word in str(error) for word in words), repr(error)
    if backend == "shm":
        assert torch.equal(tensor, torch.arange(600_000.0) + group.rank)
    assert type(caught(group.barrier).error) is MismatchError


@pytest.mark.ranks(2)
def test_a_recv_of_the_wrong_size_is_a_mismatch(group, backend):
    comm, tensor = communicator(group, backend), torch.zeros(4)
    if group.rank:
        error = caught(comm.recv, tensor, 0).error
        assert not tensor.any()
    else:
        error = caught(lambda: (comm.send(torch.ones(900_000), 1), group.barrier())).error
    assert type(error) is MismatchError and "900000" in str(error), repr(error)


@pytest.mark.ranks(2)
def test_a_broken_group_ends_its_communicators_but_not_its_parents(group, backend):
    sub = group.subgroup([0, 1])
    outer, first, second = (communicator(g, backend) for g in (group, sub, sub))
    group.barrier()
    if group.rank:
        first.abort("enough")
    for comm in (second, first):
        assert caught(comm.all_reduce, torch.ones(1)).error.reason == "enough"
        assert caught(comm.synchronize).error.reason == "enough"
    assert outer.all_reduce(torch.ones(1)).item() == 2


@pytest.mark.ranks(2)
def test_ctrl_c_in_a_call_too_short_to_wait_tells_the_peers_too(group, backend):
    sub = group.subgroup([0, 1])
    comm, tensor = communicator(sub, backend), torch.zeros(1 << 22)

    def for_ever():
        if group.rank == 0:
            comm.all_reduce(tensor)
            signal.setitimer(signal.ITIMER_REAL, 0.0005)  # less than a call takes
        while True:
            comm.all_reduce(tensor)

    def interrupt(number, frame):
        if frame.f_code is not for_ever.__code__ and frame.f_lineno > frame.f_code.co_firstlineno:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, 0.0005)  # it came between two calls

    signal.signal(signal.SIGALRM, interrupt)
    error = caught(for_ever).error
    assert type(error) is (KeyboardInterrupt, AbortedError)[group.rank]
    group.barrier(timeout=5)


@pytest.mark.ranks(2)
def test_frequent_signals_do_not_put_a_timeout_off(group, backend):
    sub = group.subgroup([0, 1])
    comm = communicator(sub, backend)
    comm._backend.seconds = 0.3
    if group.rank == 0:
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
        for outcome in (
            caught(sub.recv_obj, 1, timeout=0.3),
            caught(comm.all_reduce, torch.ones(1)),
        ):
            assert type(outcome.error) is GroupTimeoutError and outcome.seconds < 1.3
        signal.setitimer(signal.ITIMER_REAL, 0)
    group.barrier(timeout=5)
