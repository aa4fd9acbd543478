"""The group's calls with `async_op=True`, when peers fail and processes close, exit or fork."""

import contextlib
import gc
import logging
import math
import os
import signal
import threading

import pytest

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
    PyNcclCommunicator,
)
from stateless_pg._group.client.lanes import Lanes
from tests.group.test_any_source import has_left
from tests.group.test_async import LARGE, background_threads
from tests.support import await_parent, caught, eventually, holdings, results, tell
from tests.support.groups import (
    await_call,
    await_sleep,
    await_waiters,
    create,
    expect,
    fails,
    freeze,
    idle,
    in_threads,
    join,
    serve,
)


def _pending(group):
    """A call of each kind that waits for rank 1, and one that waits behind another."""
    group.send_obj(LARGE, 1)
    return [
        group.recv_obj(1, async_op=True),
        group.recv_obj(None, async_op=True),
        group.all_gather_obj(0, async_op=True),
        group.barrier(async_op=True),
        group.send_obj(LARGE, 1, async_op=True),
    ]


def test_a_death_ends_every_pending_call_and_names_the_rank(crowd, port, little_room):
    def job(rank):
        group = create(port, rank, 2)
        if rank:
            return idle(group)
        outcomes = [caught(work.wait) for work in _pending(group)]
        group.close()
        return outcomes

    survivor, victim = crowd.ranks(job, 2)
    await_waiters(port, 4)
    killed = victim.kill()
    for outcome in survivor.result():
        expect(outcome, PeerLostError, [1])
        assert outcome.ended - killed < 2


@pytest.mark.parametrize("which", [0, 3, 4])
def test_ctrl_c_in_a_wait_aborts_the_group(crowd, port, little_room, which):
    def job(rank):
        group = create(port, rank, 2)
        if rank:
            await_parent()
            return caught(group.recv_obj, 1)
        works = _pending(group)
        tell()
        return caught(works[which].wait), [caught(work.wait) for work in works]

    waiter, peer = crowd.ranks(job, 2)
    waiter.hear()
    await_sleep(waiter)
    peer.resume()
    waiter.signal(signal.SIGINT)
    expect(peer.result(), AbortedError, [0], "KeyboardInterrupt")
    interrupted, later = waiter.result()
    expect(interrupted, KeyboardInterrupt)
    for outcome in later:
        expect(outcome, AbortedError, [0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("then", ["barrier", "close"])
def test_a_collectives_error_that_nobody_waits_for_is_raised_by_the_next_call(group, then):
    group.broadcast_obj(None, group.rank, async_op=True)
    eventually(lambda: not background_threads())
    assert fails(MismatchError, getattr(group, then)).ranks == [0, 1]
    group.close()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("then", ["send_obj", "recv_obj", "close"])
def test_a_failed_send_that_nobody_waits_for_is_raised_once_and_breaks_nothing(group, then):
    if group.rank == 2:
        return group.close()
    if group.rank == 1:
        assert group.recv_obj(0) == "hello"
        return group.send_obj("welcome", 0)
    group.send_obj("hello", 1)
    eventually(lambda: has_left(group, 2))
    group.send_obj("too late", 2, async_op=True)
    eventually(lambda: not background_threads())
    arguments = {"send_obj": ("refused", 0), "recv_obj": (1,), "close": ()}[then]
    error = fails(PeerLostError, getattr(group, then), *arguments)
    assert error.ranks == [2] and "earlier send_obj(dst=2)" in str(error)
    assert then == "close" or group.recv_obj(None) == (1, "welcome")
    group.close()


@pytest.mark.ranks(2)
def test_the_sends_behind_one_that_fails_leave_no_gap(group, little_room):
    if group.rank == 0:
        group.send_obj(LARGE, 1)
        sends = [group.send_obj(n, 1, timeout=0.3, async_op=True) for n in range(3)]
        assert "behind its earlier send" in str(
            fails(GroupTimeoutError, group.send_obj, 3, 1, timeout=0)
        )
        for send in sends:
            assert fails(GroupTimeoutError, send.wait).ranks == [1]
    group.barrier()
    if group.rank == 0:
        group.send_obj("again", 1)
    else:
        assert [group.recv_obj(0), group.recv_obj(0)] == [LARGE, "again"]


@pytest.mark.ranks(3)
def test_a_plain_call_behind_a_pending_one_keeps_its_timeout_and_names_who_is_late(group):
    if group.rank == 2:
        return fails(GroupTimeoutError, group.recv_obj, 0)
    work = group.barrier(math.inf, async_op=True)
    if group.rank == 0:
        await_waiters(group.address, 3)
        assert fails(GroupTimeoutError, group.barrier, 0.05).ranks == [2]
    assert fails(GroupTimeoutError, work.wait).ranks == [2]


@pytest.mark.parametrize("ending", ["close", "drop", "exit"])
@pytest.mark.parametrize("sender", [0, 1])
def test_leaving_first_sees_sends_and_collectives_through(crowd, port, little_room, ending, sender):
    kept = []

    def job(rank):
        group = create(port, rank, 2)
        if rank != sender:
            await_parent()
            return [group.recv_obj(sender) for _ in range(3)], group.broadcast_obj(None, sender)
        for n in range(3):
            group.send_obj((n, LARGE), 1 - rank, async_op=True)
        group.broadcast_obj("goodbye", rank, async_op=True)
        kept.append(group if ending == "exit" else None)
        if ending == "close":
            group.close()
        del group
        eventually(lambda: ending == "exit" or not background_threads())

    ranks = crowd.ranks(job, 2)
    await_call(port, f"send_obj(dst={1 - sender})")
    await_sleep(ranks[sender])
    ranks[1 - sender].resume()
    assert ranks[1 - sender].result() == ([(n, LARGE) for n in range(3)], "goodbye")
    ranks[sender].result()


@pytest.mark.parametrize("on_tensors", [False, True])
def test_an_exit_that_waits_for_one_group_is_heard_of_in_the_others(crowd, on_tensors):
    kept = []

    def job(rank, address):
        first, second, third = (join(address, rank, 2, name) for name in "abc")
        busy = PyNcclCommunicator(first, "cpu") if on_tensors else first
        if rank == 0:
            kept.extend([first, second, third, busy.barrier(async_op=True)])
            return kept.append(third.broadcast_obj("last", 0, async_op=True))
        fails(PeerLostError, second.recv_obj, 0)
        last = third.broadcast_obj(None, 0)
        fails(PeerLostError, third.recv_obj, 0)
        return last, busy.barrier()

    assert results(crowd.ranks(job, 2, crowd.start(serve).hear())) == [None, ("last", None)]


@pytest.mark.ranks(2)
def test_close_waits_for_a_send_no_longer_than_its_timeout_and_says_that_it_failed(
    group, little_room
):
    if group.rank == 0:
        return eventually(lambda: has_left(group, 1))
    for _ in range(50):
        group.send_obj(LARGE, 0, timeout=0.5, async_op=True)
    outcome = caught(group.close)
    expect(outcome, GroupTimeoutError, [0], "was not sent")
    assert outcome.seconds < 5


def test_an_exit_logs_an_error_that_nobody_waited_for(crowd, port, tmp_path):
    kept = []

    def job(rank):
        logging.getLogger("stateless_pg").addHandler(logging.FileHandler(tmp_path / str(rank)))
        kept.append(group := create(port, rank, 2))
        kept.append(group.broadcast_obj(None, rank, async_op=True))

    results(crowd.ranks(job, 2))
    for rank in range(2):
        assert f"earlier broadcast_obj(src={rank}) failed" in (tmp_path / str(rank)).read_text()


@pytest.mark.ranks(2)
def test_close_ends_receives_and_a_collective_that_was_given_up(group):
    if group.rank == 0:
        return eventually(lambda: has_left(group, 1))
    works = [group.recv_obj(0, async_op=True), group.barrier(math.inf, async_op=True)]
    fails(GroupTimeoutError, works[1].wait, 0)
    group.close()
    assert not background_threads()
    for work in works:
        fails(ClosedError, work.wait)
    fails(ClosedError, group.barrier, async_op=True)


@pytest.mark.ranks(1)
def test_a_signals_handler_can_close_the_group_while_a_call_is_being_made(group, monkeypatch):
    start = Lanes.start_thread

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        start(*arguments)

    signal.signal(signal.SIGUSR1, lambda *_: group.close())
    monkeypatch.setattr(Lanes, "start_thread", interrupted)
    fails(ClosedError, group.barrier(async_op=True).wait)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["barrier", "recv_obj"])
def test_a_thread_that_cannot_be_started_aborts_the_group(group, monkeypatch, call):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    if group.rank == 0:
        return fails(AbortedError, group.barrier)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        fails(RuntimeError, getattr(group, call), 1, async_op=True)
    group.close()


@pytest.mark.ranks(2)
def test_a_forked_child_can_neither_wait_for_a_call_nor_disturb_it(group):
    if group.rank:
        group.recv_obj(0)
        group.send_obj("for the parent", 0)
        return group.barrier()
    works = [group.recv_obj(1, async_op=True), group.barrier(async_op=True)]
    if not (child := os.fork()):
        with contextlib.suppress(BaseException):
            for work in works:
                fails(ClosedError, work.wait)
            fails(ClosedError, group.barrier, async_op=True)
            fails(ClosedError, group.recv_obj, 1, async_op=True)
            del work, works
            group.close()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    group.send_obj("go", 1)
    assert [work.wait() for work in works] == ["for the parent", None]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_groups_with_pending_calls_leave_no_descriptor_or_thread(crowd, port, ending):
    def one_life(rank, fail):
        group = create(port, rank, 2)
        never = group.recv_obj(rank, async_op=True)
        group.send_obj(LARGE, 1 - rank, async_op=True)
        assert group.recv_obj(None, async_op=True).wait() == (1 - rank, LARGE)
        group.barrier(async_op=True).wait()
        if fail:
            fails(MismatchError, group.broadcast_obj(None, rank, async_op=True).wait)
            fails(MismatchError, never.wait)
        if ending == "close":
            group.close()

    def job(rank):
        before = holdings()
        for life in range(6):
            one_life(rank, fail=life % 2)
            gc.collect()
            eventually(lambda: holdings() == before)
            tell()
            await_parent()

    ranks = crowd.ranks(job, 2)
    for _ in range(6):
        [rank.hear() for rank in ranks]
        [rank.resume() for rank in ranks]
    results(ranks)


def test_calls_to_many_ranks_at_once_share_a_few_connections(crowd):
    size = 33

    def hub(address):
        with join(address, 0, size) as group:
            before = holdings()["descriptors"]
            receives = [group.recv_obj(rank, async_op=True) for rank in range(1, size)]
            tell()
            await_parent()
            for rank in range(1, size):
                group.send_obj(rank, rank, async_op=True)
            tell()
            assert [work.wait() for work in receives] == list(range(1, size))
            return holdings()["descriptors"] - before

    def spoke(address, rank):
        with join(address, rank, size) as group:
            group.send_obj(group.recv_obj(0), 0)

    server = crowd.start(serve)
    address = server.hear()
    spokes = crowd.start(in_threads, lambda n: spoke(address, n + 1), size - 1)
    centre = crowd.start(hub, address)
    centre.hear()
    freeze(server)
    centre.resume()
    centre.hear()
    server.signal(signal.SIGCONT)
    assert centre.result() < 8
    spokes.result()
