"""A fork never catches one of the package's threads in its exit, where it holds libc's locks."""

import ctypes
import os
import subprocess
import sys
import threading

import pytest

from stateless_pg import PyNcclCommunicator, RendezvousServer
from tests.support import DEADLINE, HOST, eventually, results
from tests.support.groups import create

pytestmark = pytest.mark.long


def _slow_down_exits():
    """Each new thread sleeps in libc once Python has done with it. Returns their ids so far."""
    libc, key, tasks = ctypes.CDLL(None), ctypes.c_uint(), []
    assert libc.pthread_key_create(ctypes.byref(key), libc.usleep) == 0

    def mark(*_):
        sys.setprofile(None)
        libc.pthread_setspecific(key, ctypes.c_void_p(300_000))
        tasks.append(threading.get_native_id())

    threading.setprofile(mark)
    return tasks


def _close_a_server(rank, port):
    RendezvousServer().close()


def _drop_a_group(rank, port):
    create(0, 0, 1)
    eventually(lambda: threading.active_count() == 1)


def _make_a_communicator(rank, port):
    return PyNcclCommunicator(create(port, rank, 2), "cpu", backend="gloo")


@pytest.mark.parametrize("action", [_close_a_server, _drop_a_group, _make_a_communicator])
def test_a_fork_waits_for_threads_that_are_exiting(crowd, port, action):
    def job(rank):
        tasks, _kept = _slow_down_exits(), action(rank, port)
        ended = set(tasks) - {thread.native_id for thread in threading.enumerate()}
        if (pid := os.fork()) == 0:
            os._exit(0)
        present = set(map(int, os.listdir("/proc/self/task")))
        os.waitpid(pid, 0)
        return ended, present

    for ended, present in results(crowd.ranks(job, 2)):
        assert ended and not ended & present


def test_no_thread_begins_its_exit_during_a_fork():
    script = """if True:
        import os, threading

        def let_it_end():
            go.set()
            thread.join(0.3)
            print(thread.is_alive(), flush=True)

        os.register_at_fork(before=let_it_end)  # ahead of the package's hooks, so it runs last
        from stateless_pg._os.threads import Thread

        go = threading.Event()
        thread = Thread(target=go.wait)
        thread.start()
        if os.fork() == 0:
            thread = Thread(target=print, args=["child"], kwargs={"flush": True})
            thread.start()
            thread.join()
            os._exit(0)
        os.wait()
        thread.join()
    """
    assert _run(script) == (0, "True\nchild\n", "")


@pytest.mark.parametrize("caller", [False, True], ids=["idle", "accepting"])
@pytest.mark.parametrize(
    "make",
    ["RendezvousServer(host, port)", "StatelessProcessGroup.create(host, port, 0, 1)"],
    ids=["server", "group"],
)
def test_a_signal_handler_may_close_in_the_middle_of_a_fork(port, make, caller):
    script = f"""if True:
        import os, signal, socket, time

        def interrupt():
            if {caller}:
                with socket.create_connection((host, port)):
                    time.sleep(0.2)
            signal.raise_signal(signal.SIGTERM)

        os.register_at_fork(after_in_parent=interrupt)  # ahead of the package's, so it runs first
        from stateless_pg import RendezvousServer, StatelessProcessGroup

        host, port = {HOST!r}, {port}
        made = {make}
        signal.signal(signal.SIGTERM, lambda *_: (made.close(), print("closed")))
        if os.fork() == 0:
            os._exit(0)
        os.wait()
    """
    assert _run(script) == (0, "closed\n", "")


def _run(script):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE)
    return done.returncode, done.stdout, done.stderr
