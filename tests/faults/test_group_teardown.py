"""Exits with no barrier and no close(), and how long a server outlasts its host's work."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from stateless_pg import PeerLostError, RendezvousServer
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, results, tell
from tests.support.groups import (
    await_call,
    create,
    expect,
    fails,
    freeze,
    idle,
    is_listening,
    timed,
)

_kept = []
_VALUE = bytes(range(256)) * 40_000


def broadcast_and_exit(rank, port, size, keep):
    group = create(port, rank, size)
    if keep:
        _kept.append(group)
    return group.broadcast_obj(None if rank else _VALUE, 0) == _VALUE


@pytest.mark.parametrize("keep", [False, True], ids=["dropped", "open at exit"])
def test_all_get_a_broadcast_whose_source_exits_at_once_under_fork(crowd, port, capfd, keep):
    for _ in range(4):
        assert results(crowd.ranks(broadcast_and_exit, 4, port, 4, keep)) == [True] * 4
    assert capfd.readouterr().err == ""


def late_receiver(port):
    group = create(port, 1, 2, timeout=60)
    eventually(lambda: not is_listening(port))  # the host is on its way out
    return group.recv_obj(0)


def send_and_exit(port):
    _kept.append(create(port, 0, 2))
    _kept[0].send_obj("last words", 1)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_exiting_host_stays_until_its_message_is_taken(crowd, port, capfd, method):
    host = crowd.start(send_and_exit, port, start_method=method)
    assert crowd.start(late_receiver, port).result(60) == "last words"
    host.result(5)
    assert capfd.readouterr().err == ""


def test_a_plain_interpreter_delivers_and_exits_in_silence_despite_daemon_threads(crowd, port):
    script = f"""if True:
        import threading
        from stateless_pg import StatelessProcessGroup
        from stateless_pg._group import server_status

        group = StatelessProcessGroup.create("{HOST}", {port}, 0, 2, timeout=30)
        threading.Thread(target=group.recv_obj, args=(1,), daemon=True).start()
        while not server_status(group.address, 30)[0]["missing"]:
            pass
        group.send_obj("last words", 1)
    """
    receiver = crowd.start(late_receiver, port)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert receiver.result() == "last words"


def test_a_thread_that_outlasts_a_childs_function_keeps_its_group(crowd, port):
    def host():
        group = create(port, 0, 2)
        threading.Thread(target=lambda: group.send_obj(group.recv_obj(1) + 1, 1)).start()

    def member():
        group = create(port, 1, 2)
        await_parent()
        group.send_obj(1, 0)
        return group.recv_obj(0)

    first, second = crowd.start(host), crowd.start(member)
    first.hear()
    await_call(port, "recv_obj(src=1)")
    second.resume()
    assert second.result() == 2
    eventually(lambda: first.process.exitcode == 0)


def pair_without_the_host(rank, port):
    group = create(port, rank, 3)
    pair = group.subgroup([1, 2]) if rank else None
    group.barrier()
    if rank:
        assert fails(PeerLostError, group.recv_obj, 0).ranks == [0]
        tell(pair.all_gather_obj(rank))
        return caught(pair.recv_obj, pair.rank) if await_parent() else None


def test_an_exiting_host_stays_for_a_group_without_it_and_no_longer(crowd, port):
    host, *pair = crowd.ranks(pair_without_the_host, 3, port)
    assert [each.hear() for each in pair] == [[1, 2]] * 2
    assert host.process.exitcode is None
    [each.resume(False) for each in pair]
    results(pair)
    host.result(3)


def test_an_exiting_host_stays_only_as_long_as_the_setting_says(crowd, port, monkeypatch):
    monkeypatch.setenv("STATELESS_PG_LINGER", "1")
    began = time.monotonic()
    host, *pair = crowd.ranks(pair_without_the_host, 3, port)
    [each.resume(True) for each in pair]
    for each in pair:
        each.hear()
        outcome = each.result()
        expect(outcome, PeerLostError, None, "server has closed")
        assert outcome.ended - began >= 1 and outcome.seconds < 2
    host.result(3)


def test_an_exiting_host_does_not_wait_for_idle_members(crowd, port):
    host = crowd.start(lambda: _kept.append(create(port, 0, 2)))
    crowd.start(lambda: idle(create(port, 1, 2))).hear()
    host.result(3)


def test_close_frees_the_port_unless_a_subgroup_still_uses_the_server(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        twin = group.subgroup([1, 0])
        group.close()
        assert is_listening(port)
        assert twin.all_gather_obj(rank) == [1, 0]
        if rank:
            return idle(twin)
        twin.close()
        RendezvousServer(HOST, port).close()

    crowd.ranks(job, 2)[0].result()


@pytest.mark.parametrize("frozen", [0, 1], ids=["host", "member"])
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_leaving_does_not_block_on_a_frozen_peer(crowd, port, frozen, ending):
    def job(rank):
        held = [create(port, rank, 2)]
        held[0].send_obj("never taken", 1 - rank)
        idle(None)
        return timed(held[0].close if ending == "close" else held.clear)

    ranks = crowd.ranks(job, 2)
    [rank.hear() for rank in ranks]
    freeze(ranks[frozen])
    ranks[1 - frozen].resume()
    assert ranks[1 - frozen].hear() < 0.5


@pytest.mark.parametrize("victim", [0, 1], ids=["host", "member"])
def test_a_restarted_rank_forms_a_fresh_group_on_the_same_port(crowd, port, victim):
    def first_life(rank):
        dead = create(port, rank, 2)
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        fails(PeerLostError, dead.barrier)
        return create(port, rank, 2).all_gather_obj("survivor")

    ranks = crowd.ranks(first_life, 2)
    ranks[victim].process.join(DEADLINE)
    restarted = crowd.start(lambda: create(port, victim, 2).all_gather_obj("restarted"))
    expected = ["restarted" if rank == victim else "survivor" for rank in range(2)]
    assert results([ranks[1 - victim], restarted]) == [expected] * 2
