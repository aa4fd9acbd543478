"""A forked child neither harms its parent's groups nor hides its parent's death."""

import gc
import os
import signal
import subprocess
import sys

import pytest

from stateless_pg import ClosedError, PeerLostError, RendezvousServer
from tests.support import DEADLINE, HOST, Crowd, caught, results, tell
from tests.support.groups import WAITS, await_waiters, create, expect, fails, idle, join, listeners


@pytest.mark.parametrize("ending", ["drop", "close", "abort", "exit"])
def test_a_child_cannot_use_or_harm_its_parents_group(crowd, port, capfd, ending):
    held = []

    def child():
        for call in [*WAITS.values(), lambda g: g.shrink(), lambda g: g.store]:
            assert "fork" in str(fails(ClosedError, call, held[0]))
        assert listeners() == set()
        if ending == "drop":
            held.clear()
            gc.collect()
        elif ending != "exit":
            getattr(held[0], ending)()

    def job(rank):
        held.append(create(port, rank, 2))
        held[0].store.set(str(rank), "before")
        with Crowd() as own:
            own.start(child).result()
        assert held[0].store.get(str(1 - rank)) == b"before"
        return held[0].all_gather_obj(rank)

    assert results(crowd.ranks(job, 2)) == [[0, 1]] * 2
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("victim", [0, 1], ids=["host", "member"])
def test_a_child_that_outlives_its_killed_parent_hides_nothing(crowd, port, victim):
    def job(rank):
        group = create(port, rank, 2)
        if rank != victim:
            return caught(group.barrier)
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(DEADLINE)
            tell(os.getpid())
            signal.pause()
        os.waitpid(pid, 0)

    ranks = crowd.ranks(job, 2)
    orphan = ranks[victim].hear()
    try:
        await_waiters(port, 1)
        killed = ranks[victim].kill()
        outcome = ranks[1 - victim].result()
        expect(outcome, PeerLostError, [victim])
        assert outcome.ended - killed < 1
        RendezvousServer(HOST, port).close()
    finally:
        os.kill(orphan, signal.SIGKILL)


def test_a_child_may_join_its_parents_server_and_start_its_own(crowd):
    def child():
        server.close()
        with create(0, 0, 1) as own:
            assert own.all_gather_obj("alone") == ["alone"]
        return join(server.address, 1, 2).all_gather_obj("child")

    with RendezvousServer() as server:
        started = crowd.start(child)
        with join(server.address, 0, 2) as group:
            assert group.all_gather_obj("parent") == started.result() == ["parent", "child"]


@pytest.mark.chooses_its_path  # as the interpreter that it starts has the usual one
def test_a_bare_fork_that_runs_the_interpreters_exit_harms_nothing(crowd, port):
    script = f"""if True:
        import os, sys
        from stateless_pg import StatelessProcessGroup

        with StatelessProcessGroup.create("{HOST}", {port}, 0, 2, timeout=30) as group:
            group.store.set("key", "value")
            if os.fork() == 0:
                sys.exit(7)
            print(os.waitstatus_to_exitcode(os.wait()[1]), group.all_gather_obj(0))
    """
    peer = crowd.start(lambda: create(port, 1, 2, timeout=60).all_gather_obj(1))
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "7 [0, 1]\n", "")
    assert peer.result() == [0, 1]


def test_a_program_that_a_rank_runs_inherits_no_socket(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        group.store.set("key", "value")
        if rank:
            return idle(group)
        command = ["ls", "-l", "/proc/self/fd"]
        return subprocess.run(command, close_fds=False, capture_output=True, text=True).stdout

    listing = crowd.ranks(job, 2)[0].result()
    assert "pipe:" in listing and "socket:" not in listing
