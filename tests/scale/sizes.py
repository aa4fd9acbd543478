"""One large group, of processes or of threads: what joining, meeting and shrinking cost."""

import gc
import sys
import threading
import time
from typing import NamedTuple

from stateless_pg import RendezvousServer
from tests.support import Crowd, await_parent, results, tell
from tests.support.groups import join

BARRIERS = 20
PHASES = ("join", "barrier", "all_gather_obj", "shrink", "close")
_TIMEOUT = 120


class Cost(NamedTuple):
    wall: float
    #: Of the members and the server together.
    cpu: float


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


def _clocks():
    return time.monotonic(), time.process_time()


def _costs(readings):
    costs = {}
    for name, before, after in zip(PHASES, readings, readings[1:], strict=False):
        times = BARRIERS if name == "barrier" else 1
        costs[name] = Cost(*((b - a) / times for a, b in zip(before, after, strict=True)))
    return costs


def of_threads(size):
    """The server is in the same process, which is the hardest case for the coordinator."""
    with Crowd() as crowd:
        return crowd.start(_threads, size).result(5 * _TIMEOUT)


def _threads(size):
    gc.freeze()
    # Each thread that waits for the GIL wakes once an interval, at a cost that is quadratic in the
    # threads and is the interpreter's own.
    sys.setswitchinterval(1.0)
    readings = []
    gate = threading.Barrier(size, lambda: readings.append(_clocks()))

    def member(rank):
        try:
            gate.wait()
            for _ in _phases(server.address, rank, size):
                gate.wait()
        except BaseException:
            gate.abort()
            raise

    with RendezvousServer() as server:
        threads = [threading.Thread(target=member, args=(rank,)) for rank in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert not gate.broken, "a member failed"
    return _costs(readings)


def of_processes(size):
    with Crowd() as crowd:
        server = crowd.start(_serve)
        members = crowd.ranks(_process, size, server.hear(), size)
        readings, everyone = [], [*members, server]
        for _ in range(len(PHASES) + 1):
            spent = sum(member.hear(_TIMEOUT) for member in members)
            now = time.monotonic()
            server.resume(True)
            readings.append((now, spent + server.hear()))
            for member in members:
                member.resume()
        server.resume(False)
        results(everyone, _TIMEOUT)
    return _costs(readings)


def _serve():
    with RendezvousServer() as server:
        tell(server.address)
        while await_parent():
            tell(time.process_time())


def _process(rank, address, size):
    gc.freeze()
    tell(time.process_time())
    await_parent()
    for _ in _phases(address, rank, size):
        tell(time.process_time())
        await_parent()
