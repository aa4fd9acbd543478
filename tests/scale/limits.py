"""Too low a descriptor limit: the error must name a limit, and that limit must be enough.

Each case takes a number of members, and returns the error's text.
"""

import contextlib
import os
import queue
import re
import resource
import threading

import torch

from stateless_pg import PyNcclCommunicator, RendezvousError, RendezvousServer
from stateless_pg.testing import get_open_port
from tests.support import Crowd, await_parent, results, tell
from tests.support.groups import create, fails, idle, join, serve
from tests.support.raw import RawClient

_SECONDS = 100


def _allow(limit):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, most))


def _take_all():
    held = []
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))
    return held


def _leave_room(room, taken=0):
    """Open about `taken` files, and set the limit to allow exactly `room` more."""
    _allow(max(map(int, os.listdir("/proc/self/fd"))) + 1 + taken + room)
    held = _take_all()
    for descriptor in held[len(held) - room :]:
        os.close(descriptor)


def _advice(error):
    found = re.search(r"raise that to (\d+) or more \(ulimit -n\)", str(error))
    assert type(error) is RendezvousError and found, repr(error)
    return int(found[1])


def _meet(address, size):
    """With members as threads. Tells the first error, or None once all have the right answer."""

    def member(rank):
        try:
            groups.append(group := join(address, rank, size, timeout=_SECONDS))
            assert group.all_gather_obj(rank) == list(range(size))
            outcomes.put(None)
        except Exception as error:
            outcomes.put(error)

    groups, outcomes = [], queue.SimpleQueue()
    for rank in range(size):
        threading.Thread(target=member, args=(rank,), daemon=True).start()
    tell(next(filter(None, (outcomes.get() for _ in range(size))), None))
    await_parent()


def _short(room, taken, raised, function, *args):
    _leave_room(room, taken)
    if raised:
        _allow(raised)
    function(*args)


def _twice(start):
    """`start(crowd, raised)` starts the child that runs `_meet`: short of room, then as advised."""
    with Crowd() as crowd:
        error = start(crowd, None).hear(_SECONDS)
    with Crowd() as crowd:
        again = start(crowd, _advice(error)).hear(_SECONDS)
    assert again is None, repr(again)
    return str(error)


def _poor_server(size, taken):
    def start(crowd, raised):
        address = crowd.start(_short, size + 40, taken, raised, serve).hear()
        return crowd.start(_meet, address, size)

    return _twice(start)


def server_process(size):
    return _poor_server(size, 0)


def server_process_with_many_files(size):
    """The group would fit, were it not for what else the program has open."""
    return _poor_server(size, 4 * size)


def _drained_server(size, left):
    """Before each joiner, the program takes all but `left`. The first finds a stranger there."""

    def job():
        with RendezvousServer() as server:
            tell(server.address)
            lowest = [os.open(os.devnull, os.O_RDONLY) for _ in range(left)]
            await_parent()
            _leave_room(0, taken=size)
            while True:
                for descriptor in lowest:
                    os.close(descriptor)
                tell()
                if raised := await_parent():
                    break
                server._server.wait_idle()
                lowest = _take_all()[:left]
            _allow(raised)
            idle(server)

    with Crowd() as crowd:
        server = crowd.start(job)
        address = server.hear()
        with join(address, 0, 1, "formed") as formed, RawClient(address) as stranger:
            stranger.hello()
            for _ in range(3):
                server.resume()
                server.hear()
                error = fails(RendezvousError, join, address, 0, 1, timeout=5)
                assert formed.all_gather_obj(2) == [2]
        server.resume(_advice(error))
        server.hear()
        with join(address, 0, 1) as group:
            assert group.all_gather_obj(1) == [1]
    return str(error)


def server_process_with_none_left(size):
    """The store's connections, or the rest of the program, may take the very last one."""
    return _drained_server(size, 0)


def server_process_with_one_left(size):
    """It is enough for a lifeline but not for the store, and its number is far from the limit."""
    return _drained_server(size, 1)


def members_as_threads(size):
    def start(crowd, raised):
        return crowd.start(_short, size, 0, raised, _meet, crowd.start(serve).hear(), size)

    return _twice(start)


def _meet_at_home(size):
    with RendezvousServer() as server:
        _meet(server.address, size)


def members_and_server_in_one_process(size):
    return _twice(lambda crowd, up: crowd.start(_short, 2 * size + 64, 0, up, _meet_at_home, size))


def starting_a_server(size):
    def job():
        _leave_room(5)
        error = fails(RendezvousError, create, 0, 0, 1)
        _allow(_advice(error))
        assert create(0, 0, 1).all_gather_obj(1) == [1]
        return str(error)

    with Crowd() as crowd:
        return crowd.start(job).result()


def _communicator(backend, size, poor):
    """Every rank is told and the group stays usable, up to the least room that is accepted."""

    def job(rank, port):
        group, errors = create(port, rank, size), []
        if rank == poor:
            _leave_room(size + 1)
        while True:
            try:
                comm = PyNcclCommunicator(group, "cpu", backend=backend)
                break
            except RendezvousError as error:
                errors.append(error)
            assert errors[-1].ranks == [poor], repr(errors[-1])
            if rank == poor:
                _allow(limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0] + 1)
                assert limit <= _advice(errors[0])
        assert comm.all_reduce(torch.ones(1)).item() == size
        return str(errors[0])

    with Crowd() as crowd:
        return results(crowd.ranks(job, size, get_open_port()), _SECONDS)[0]


def shm_communicator(size):
    return _communicator("shm", min(size // 16, 12), 0)


def gloo_communicator(size):
    return _communicator("gloo", min(size // 16, 12), 1)


CASES = (
    *(server_process, server_process_with_many_files, server_process_with_none_left),
    *(server_process_with_one_left, starting_a_server, members_as_threads),
    *(members_and_server_in_one_process, shm_communicator, gloo_communicator),
)
