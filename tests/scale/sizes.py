"""One large group, of processes or of threads: what joining, meeting and resuming cost."""

import contextlib
import gc
import logging
import sys
import threading
import time
from typing import NamedTuple

from stateless_pg import RendezvousServer
from tests.support import HOST, Crowd, await_parent, results, tell
from tests.support.groups import join
from tests.support.restarts import Service

BARRIERS = 20
PHASES = ("join", "barrier", "all_gather_obj", "shrink", "close", "resume")
#: Not a column: the members join again, on a server whose groups can resume.
_STEPS = (*PHASES[:-1], None, PHASES[-1])
_TIMEOUT = 120


class Cost(NamedTuple):
    wall: float
    #: Of the members and the server together.
    cpu: float


class _Servers:
    """The first is plain. The second is replaced just as the members begin their last phase."""

    def __init__(self, port):
        self._port, self._steps = port, 0
        self._server = RendezvousServer(HOST, port)

    def before_step(self):
        if _STEPS[self._steps :][:1] in ((None,), ("resume",)):
            self._server.close()
            self._server = RendezvousServer(HOST, self._port, resume_within=_TIMEOUT)
        self._steps += 1

    def close(self):
        self._server.close()


def _phases(address, rank, size):
    """Yields after each phase, having checked its result."""
    group = join(address, rank, size, timeout=_TIMEOUT)
    assert (group.rank, group.local_rank) == (rank, rank)
    yield
    for _ in range(BARRIERS):
        group.barrier()
    yield
    assert group.all_gather_obj(rank * 3) == list(range(0, 3 * size, 3))
    yield
    with group, group.shrink() as shrunk:
        assert (shrunk.rank, shrunk.world_size) == (rank, size)
        yield
    yield
    with join(address, rank, size, timeout=_TIMEOUT) as group:
        group.store.add("count", 1)
        group.barrier()
        group.send_obj(rank, (rank + 1) % size)
        yield
        group.barrier()
        assert group.recv_obj(None) == ((rank - 1) % size,) * 2
        yield
        assert rank or group.store.get("count") == b"%d" % size


def _clocks():
    return time.monotonic(), time.process_time()


def _costs(readings):
    costs = {}
    for name, before, after in zip(_STEPS, readings, readings[1:], strict=False):
        times = BARRIERS if name == "barrier" else 1
        costs[name] = Cost(*((b - a) / times for a, b in zip(before, after, strict=True)))
    return {name: costs[name] for name in PHASES}


def of_threads(size):
    """The server is in the same process, which is the hardest case for the coordinator."""
    with Crowd() as crowd:
        return crowd.start(_threads, Service(crowd).port, size).result(5 * _TIMEOUT)


def _prepare():
    gc.freeze()
    logging.getLogger("stateless_pg").setLevel(logging.ERROR)  # each member warns of the restart


def _threads(port, size):
    _prepare()
    # Each thread that waits for the GIL wakes once an interval, at a cost that is quadratic in the
    # threads and is the interpreter's own.
    sys.setswitchinterval(1.0)
    readings, servers = [], _Servers(port)
    gate = threading.Barrier(size, lambda: (readings.append(_clocks()), servers.before_step()))

    def member(rank):
        try:
            gate.wait()
            for _ in _phases(f"{HOST}:{port}", rank, size):
                gate.wait()
        except BaseException:
            gate.abort()
            raise

    with contextlib.closing(servers):
        threads = [threading.Thread(target=member, args=(rank,)) for rank in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert not gate.broken, "a member failed"
    return _costs(readings)


def of_processes(size):
    with Crowd() as crowd:
        server = crowd.start(_serve, Service(crowd).port)
        members = crowd.ranks(_process, size, server.hear(), size)
        readings = []
        for _ in range(len(_STEPS) + 1):
            spent = sum(member.hear(_TIMEOUT) for member in members)
            now = time.monotonic()
            server.resume(True)
            readings.append((now, spent + server.hear()))
            for member in members:
                member.resume()
        results(members, _TIMEOUT)
        server.resume(False)
        server.result(_TIMEOUT)
    return _costs(readings)


def _serve(port):
    with contextlib.closing(_Servers(port)) as servers:
        tell(f"{HOST}:{port}")
        while await_parent():
            spent = time.process_time()
            servers.before_step()
            tell(spent)


def _process(rank, address, size):
    _prepare()
    tell(time.process_time())
    await_parent()
    for _ in _phases(address, rank, size):
        tell(time.process_time())
        await_parent()
