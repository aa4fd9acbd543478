"""Ctrl-C at any point in starting a server, or a group on one, leaves nothing behind."""

import gc
import inspect
import itertools
import socket
import sys
import threading
import time
from pathlib import Path

import pytest
from torch.distributed import HashStore

import stateless_pg
from stateless_pg import RendezvousServer, StatelessProcessGroup
from stateless_pg._group.server.server import Server, ServerRef
from stateless_pg._os import lifetime, threads
from tests.support import HOST, eventually, holdings
from tests.support.groups import create, fails, is_listening

_PACKAGE = str(Path(stateless_pg.__file__).parent)

STARTS = {
    "server": lambda port: RendezvousServer(HOST, port),
    "create": lambda port: create(port, 0, 1),
    "socket": lambda _: create(0, 0, 1, listen_socket=socket.create_server((HOST, 0))),
    "store": lambda _: StatelessProcessGroup(0, 1, HashStore(), bind_host=HOST),
}


def _is_a_point(frame, event):
    """Python runs signal handlers as a function begins, and after a call into C."""
    # A generator is also entered to be finalised, where Python drops every exception.
    begins = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
    if begins and frame.f_code is threading.Event.wait.__code__:
        return True  # a thread has been started, and may not be running yet
    while frame.f_code.co_filename == threading.__file__:
        if isinstance(frame.f_locals.get("self"), threading.Thread):
            return False  # Python's own bookkeeping, which is a listed limit
        frame = frame.f_back
    return frame.f_code.co_filename.startswith(_PACKAGE) and (begins or event == "c_return")


def _is_interrupted_at(point, start, port):
    points = itertools.count()

    def profile(frame, event, _):
        if _is_a_point(frame, event) and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        made = start(port)
    except KeyboardInterrupt:
        time.sleep(0.002)  # other threads run while the exception keeps its frames alive
        return True
    finally:
        sys.setprofile(None)
    made.close()
    assert next(points) <= point, "the interrupt was lost"
    return False


@pytest.mark.long
@pytest.mark.parametrize("start", STARTS)
def test_ctrl_c_at_each_point_of_a_start_leaves_nothing(crowd, port, start):
    def job():
        STARTS[start](port).close()  # torch keeps a few descriptors from its first store
        gc.freeze()  # or each collection would go through all of torch
        before = holdings()

        def nothing_is_left():
            gc.collect()
            return not lifetime.tracked() and all(n <= before[k] for k, n in holdings().items())

        for point in itertools.count():
            if not _is_interrupted_at(point, STARTS[start], port):
                return point
            eventually(nothing_is_left)

    assert crowd.start(job).result() > 100


def test_a_server_that_gets_no_thread_frees_its_port_and_lets_the_process_exit(crowd, port):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    def job():
        threads.Thread.start = refuse
        fails(RuntimeError, RendezvousServer, HOST, port)
        return is_listening(port), lifetime.tracked()

    assert crowd.start(job).result() == (False, [])


def test_ctrl_c_as_a_failed_start_lets_go_of_its_server_still_frees_the_port(crowd, port):
    def interrupted(*_):
        Server._post = post
        raise KeyboardInterrupt

    def release(hold):
        hold.server.wait_idle()  # so that nothing else is left to wake it
        Server._post = interrupted
        original(hold)

    def job():
        ServerRef.release = release
        fails(KeyboardInterrupt, create, port, 0, 2, timeout=0.2)
        gc.collect()
        return eventually(lambda: not lifetime.tracked())

    post, original = Server._post, ServerRef.release
    assert crowd.start(job).result()
