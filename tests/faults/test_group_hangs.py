"""A peer that dies, is late, freezes or gives up ends every wait, on time and by name."""

import ctypes
import inspect
import math
import multiprocessing
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stateless_pg import (
    AbortedError,
    ClosedError,
    GroupTimeoutError,
    PeerLostError,
    RendezvousError,
    StatelessProcessGroup,
)
from tests.support import HOST, await_parent, caught, results, tell
from tests.support.groups import (
    WAITS,
    await_call,
    await_waiters,
    create,
    expect,
    fails,
    freeze,
    idle,
    join,
)


def test_a_barrier_that_times_out_names_the_ranks_that_never_came(crowd, port):
    def job(rank):
        group = create(port, rank, 4)
        if rank >= 2:
            await_parent()
        tell(caught(group.barrier, timeout=1))
        await_parent()
        return caught(group.all_gather_obj, rank)

    ranks = crowd.ranks(job, 4)
    waited = [rank.hear() for rank in ranks[:2]]
    for outcome in waited:
        expect(outcome, GroupTimeoutError, [2, 3], "barrier", f"{HOST}:{port}", "ranks 2 and 3")
        assert 1 <= outcome.ended - min(each.began for each in waited) < 2
    for late in ranks[2:]:
        late.resume()
        expect(late.hear(), GroupTimeoutError, [2, 3])
    for rank in ranks:
        rank.resume()
        expect(rank.hear(), GroupTimeoutError, [2, 3], "all_gather_obj", "in barrier")


@pytest.mark.parametrize("call", WAITS)
def test_a_killed_peer_is_named_within_a_second(crowd, port, capfd, call):
    def job(rank):
        group = create(port, rank, 3)
        tell(idle(group) if rank == 1 else caught(WAITS[call], group, timeout=math.inf))
        await_parent()

    first, victim, last = crowd.ranks(job, 3)
    victim.hear()
    await_waiters(port, 2)
    killed = victim.kill()
    for survivor in (first, last):
        outcome = survivor.hear()
        expect(outcome, PeerLostError, [1], call, f"pid {victim.pid}", "died")
        assert outcome.ended - killed < 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("call", WAITS)
def test_a_killed_host_is_named_within_a_second(crowd, port, capfd, call):
    def job(rank):
        group = create(port, rank, 3)
        return caught(WAITS[call], group) if rank == 2 else idle(group)

    host, other, waiter = crowd.ranks(job, 3)
    host.hear(), other.hear()
    await_waiters(port, 1)
    killed = host.kill()
    outcome = waiter.result()
    expect(outcome, PeerLostError, [0], "rank 0")
    assert outcome.ended - killed < 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("victim", [0, 1])
def test_a_kill_amid_large_transfers_is_seen_in_silence(crowd, port, capfd, victim):
    def job(rank):
        group, data = create(port, rank, 3), bytes(24 << 20)

        def for_ever():
            while True:
                assert group.broadcast_obj(data, 1) == data
                if rank == victim:
                    tell()

        tell(caught(for_ever))
        await_parent()

    ranks = crowd.ranks(job, 3)
    ranks[victim].hear()
    killed = ranks.pop(victim).kill()
    for survivor in ranks:
        outcome = survivor.hear()
        expect(outcome, PeerLostError, [victim])
        assert outcome.ended - killed < 1
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("leaver", [0, 1])
@pytest.mark.parametrize("how", ["closed the group", "dropped the group", "exited"])
def test_a_peer_that_leaves_while_needed_is_named_with_how(crowd, port, leaver, how):
    kept = []

    def job(rank):
        kept.append(create(port, rank, 2))
        if rank != leaver:
            return caught(kept[0].barrier)
        await_parent()
        if how != "exited":
            kept.clear() if how == "dropped the group" else kept[0].close()
            await_parent()

    ranks = crowd.ranks(job, 2)
    await_call(port, "barrier")
    left = time.monotonic()
    ranks[leaver].resume()
    outcome = ranks[1 - leaver].result()
    expect(outcome, PeerLostError, [leaver], how)
    assert outcome.ended - left < 1


def test_a_peer_that_dies_while_the_group_forms_is_named(crowd, port):
    host, victim = crowd.ranks(lambda rank: caught(create, port, rank, 3), 2)
    await_waiters(port, 2)
    killed = victim.kill()
    outcome = host.result()
    expect(outcome, PeerLostError, [1], "forming")
    assert outcome.ended - killed < 1


def test_a_host_that_dies_while_the_group_forms_is_named(crowd, port):
    host, other = crowd.ranks(lambda rank: caught(create, port, rank, 3), 2)
    await_waiters(port, 2)
    killed = host.kill()
    outcome = other.result()
    expect(outcome, PeerLostError, [0])
    assert outcome.ended - killed < 1


def test_a_departure_fails_only_the_calls_that_need_that_rank(crowd, port):
    def job(rank):
        group = create(port, rank, 3)
        if rank == 2:
            return group.send_obj("last words", 0)
        if rank == 0:
            assert group.recv_obj(2) == "last words"
        assert fails(PeerLostError, group.recv_obj, 2).ranks == [2]
        assert fails(PeerLostError, group.send_obj, "hello?", 2).ranks == [2]
        group.send_obj(rank, 1 - rank)
        assert group.recv_obj(1 - rank) == 1 - rank
        tell()
        await_parent()
        assert fails(PeerLostError, group.barrier).ranks == [2]
        tell()
        await_parent()

    survivors = crowd.ranks(job, 3)[:2]
    for _ in range(2):
        [each.hear() for each in survivors]
        [each.resume() for each in survivors]
    results(survivors)


@pytest.mark.parametrize("frozen", [0, 1], ids=["host", "member"])
def test_a_frozen_peer_times_every_kind_of_call_out_on_time(crowd, port, capfd, frozen):
    calls = {
        "barrier": lambda g, **k: g.barrier(**k),
        "small": lambda g, **k: g.all_gather_obj(1, **k),
        "large": lambda g, **k: g.all_gather_obj(bytes(32 << 20), **k),
        "recv_obj": lambda g, **k: g.recv_obj(frozen, **k),
        "subgroup": lambda g, **k: g.subgroup([0, 1], **k),
        "split": lambda g, **k: g.split(0, **k),
    }

    def job(rank):
        groups = [create(port, rank, 2) for _ in calls]
        idle(groups)
        with ThreadPoolExecutor(len(calls)) as pool:
            pairs = zip(calls.values(), groups, strict=True)
            return list(pool.map(lambda pair: caught(*pair, timeout=0.5), pairs))

    ranks = crowd.ranks(job, 2)
    [rank.hear() for rank in ranks]
    freeze(ranks[frozen])
    ranks[1 - frozen].resume()
    for outcome in ranks[1 - frozen].result():
        expect(outcome, GroupTimeoutError, [frozen])
        assert 0.5 <= outcome.seconds < 1.5
    assert capfd.readouterr().err == ""


def test_a_receive_that_a_frozen_host_timed_out_breaks_nothing(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        idle(group)
        if rank == 0:
            return group.send_obj("awake", 1)
        tell(caught(group.recv_obj, 0, timeout=0))
        return group.recv_obj(0)

    host, member = crowd.ranks(job, 2)
    host.hear(), member.hear()
    freeze(host)
    member.resume()
    expect(member.hear(), GroupTimeoutError, [0])
    host.signal(signal.SIGCONT)
    host.resume()
    assert member.result() == "awake"


def test_holding_the_gil_never_looks_like_death(crowd, port, monkeypatch):
    monkeypatch.setenv("STATELESS_PG_KEEPALIVE", "5")  # which gives up after 2 s of silence

    def job(rank):
        group = create(port, rank, 3)
        if rank < 2:
            ctypes.PyDLL(None).sleep(3)
        return group.all_gather_obj(rank)

    assert results(crowd.ranks(job, 3)) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("quitter", [0, 1])
@pytest.mark.parametrize("how", ["abort", "with", "exit code"])
def test_giving_up_tells_the_peers_who_and_why(crowd, port, quitter, how):
    def give_up(group):
        with group:
            await_parent()
            if how == "abort":
                group.abort("out of memory")
                assert fails(AbortedError, group.barrier).rank == quitter
            sys.exit(3) if how == "exit code" else int("out of memory")

    def job(rank):
        group = create(port, rank, 3)
        if rank == quitter:
            return caught(give_up, group).error
        return caught(group.barrier) if rank == 2 else caught(group.recv_obj, 2)

    ranks = crowd.ranks(job, 3)
    await_call(port, "barrier", "recv_obj(src=2)")
    began = time.monotonic()
    ranks[quitter].resume()
    outcomes = results(ranks)
    assert isinstance(outcomes.pop(quitter), SystemExit if how == "exit code" else ValueError)
    reason = "SystemExit: 3" if how == "exit code" else "out of memory"
    for outcome in outcomes:
        expect(outcome, AbortedError, [quitter], reason)
        assert outcome.error.rank == quitter and reason in outcome.error.reason
        assert outcome.ended - began < 1


@pytest.mark.ranks(2)
def test_a_reason_of_any_length_and_content_arrives(group):
    if group.rank:
        group.abort("\udc80é" + "x" * 3_000_000)
    else:
        assert fails(AbortedError, group.barrier).reason.startswith("\\udc80éxxx")


@pytest.mark.parametrize("call", [*WAITS, "shrink"])
def test_closing_a_group_ends_another_threads_wait(crowd, port, call):
    def job(rank):
        group = create(port, rank, 3)
        if rank < 2:
            return idle(group)
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(caught, WAITS.get(call, StatelessProcessGroup.shrink), group)
            await_parent()
            closed = time.monotonic()
            group.close()
            return closed, waiting.result()

    host, _, closer = crowd.ranks(job, 3)
    host.hear()
    await_waiters(port, 1)
    closer.resume()
    closed, outcome = closer.result()
    expect(outcome, ClosedError)
    assert outcome.ended - closed < 1


def test_a_signal_handler_may_close_the_group_beneath_its_own_wait(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        signal.signal(signal.SIGTERM, lambda *_: group.close())
        return idle(group) if rank else caught(group.barrier)

    host, other = crowd.ranks(job, 2)
    other.hear()
    await_waiters(port, 1)
    host.signal(signal.SIGTERM)
    expect(host.result(), ClosedError)


def test_joining_times_out_naming_who_is_missing(crowd, port):
    host = crowd.start(lambda: caught(create, port, 0, 4))
    await_waiters(port, 1)
    outcome = caught(create, port, 2, 4, timeout=0.3)
    expect(outcome, GroupTimeoutError, [1, 3], "create", "ranks 1 and 3")
    assert 0.3 <= outcome.seconds < 1.3
    expect(host.result(), GroupTimeoutError, [1, 3], "bind_host")


def test_with_no_rank_zero_the_others_time_out_naming_it(port):
    outcome = caught(StatelessProcessGroup.create, HOST, port, 1, 2, store_timeout=0.2)
    expect(outcome, GroupTimeoutError, [0], "nothing listens")
    assert 0.2 <= outcome.seconds < 1.2


def test_a_port_that_accepts_and_stays_silent_is_called_that():
    with socket.create_server((HOST, 0)) as silent:
        outcome = caught(create, silent.getsockname()[1], 1, 2, timeout=0.2)
    expect(outcome, GroupTimeoutError, None, "stays silent")
    assert 0.2 <= outcome.seconds < 1.2


@pytest.mark.parametrize(
    ("greeting", "phrase"),
    [(b"SSH-2.0-OpenSSH\r\n", "some other program"), (b"SPG\0\0\x63", "protocol version 99")],
)
def test_another_program_or_version_on_the_port_is_refused_at_once(greeting, phrase):
    def answer():
        with listener.accept()[0] as connection:
            connection.sendall(greeting)
            connection.recv(100)

    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=answer)
        thread.start()
        outcome = caught(join, f"{HOST}:{listener.getsockname()[1]}", 0, 1)
        thread.join()
    expect(outcome, RendezvousError, None, phrase)
    assert outcome.seconds < 1


def test_a_peer_that_exits_by_an_exception_is_named_with_it(crowd, port):
    def crash():
        group = create(port, 1, 2)
        raise KeyError(f"no layer in rank {group.rank}")

    def job():
        peer = multiprocessing.get_context("fork").Process(target=crash)
        peer.start()
        return caught(create(port, 0, 2).barrier)

    # Newer multiprocessing disposes of the exception, and so of the group, before its exit hooks.
    in_time = "_exit_function()" in inspect.getsource(multiprocessing.Process._bootstrap)
    words = ("KeyError", "no layer in rank 1") if in_time else ("dropped the group", "see its log")
    expect(crowd.start(job).result(), PeerLostError, [1], *words)
