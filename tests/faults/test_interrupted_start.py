"""Ctrl-C at any point in starting a server, or a group on one, leaves nothing behind."""

import gc
import inspect
import itertools
import socket
import sys
import threading
from pathlib import Path

import pytest
from torch.distributed import HashStore

import stateless_pg
from stateless_pg import RendezvousServer, StatelessProcessGroup
from stateless_pg._group import process, threads
from tests.group.helpers import create, fails, is_listening
from tests.support import HOST, eventually, holdings

_PACKAGE = str(Path(stateless_pg.__file__).parent)

STARTS = {
    "server": lambda port: RendezvousServer(HOST, port),
    "create": lambda port: create(port, 0, 1),
    "socket": lambda _: create(0, 0, 1, listen_socket=socket.create_server((HOST, 0))),
    "store": lambda _: StatelessProcessGroup(0, 1, HashStore(), bind_host=HOST),
}


def _is_interrupted_at(point, start, port):
    """Counts where Python runs signal handlers: as a function begins, and after a call into C."""
    points = itertools.count()

    def profile(frame, event, _):
        code = frame.f_code
        # A generator is also entered to be finalised, where Python drops every exception.
        begins = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        ours = code.co_filename.startswith(_PACKAGE) and (begins or event == "c_return")
        if (ours or (begins and code is threading.Event.wait.__code__)) and next(points) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        made = start(port)
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    made.close()
    assert next(points) <= point, "the interrupt was lost"
    return False


@pytest.mark.parametrize("start", STARTS)
def test_ctrl_c_at_each_point_of_a_start_leaves_nothing(crowd, port, start):
    def job():
        STARTS[start](port).close()  # torch keeps a few descriptors from its first store
        gc.freeze()  # or each collection would go through all of torch
        before = holdings()

        def nothing_is_left():
            gc.collect()
            return not process.tracked() and all(n <= before[k] for k, n in holdings().items())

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
        return is_listening(port), process.tracked()

    assert crowd.start(job).result() == (False, [])
