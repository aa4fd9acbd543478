"""Ways to start groups, and to see what a server holds, that the group's tests share."""

import os
import signal
import socket
import struct
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from stateless_pg import (
    PyNcclCommunicator,
    RendezvousServer,
    StatelessProcessGroup,
)
from stateless_pg._group.client.status import server_status
from stateless_pg._group.server.server import _running
from stateless_pg.errors import RendezvousError
from tests.support import DEADLINE, HOST, await_parent, caught, eventually, tell

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "stateless_pg"]

#: Every call that waits for rank 1, as another rank makes it.
WAITS = {
    "barrier": lambda g, **k: g.barrier(**k),
    "broadcast_obj": lambda g, **k: g.broadcast_obj(None, 1, **k),
    "all_gather_obj": lambda g, **k: g.all_gather_obj(g.rank, **k),
    "gather_obj": lambda g, **k: g.gather_obj(g.rank, 1, **k),
    "scatter_obj": lambda g, **k: g.scatter_obj(None, 1, **k),
    "recv_obj": lambda g, **k: g.recv_obj(1, **k),
    "subgroup": lambda g, **k: g.subgroup(range(g.world_size), **k),
    "split": lambda g, **k: g.split(0, **k),
}


def create(port, rank, size, **options):
    return StatelessProcessGroup.create(HOST, port, rank, size, **{"timeout": DEADLINE} | options)


def join(address, rank, size, name="job", **options):
    return StatelessProcessGroup.join(address, name, size, rank, **{"timeout": DEADLINE} | options)


def in_threads(function, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def idle(group):
    """In a child: stay in the group, making no call, until resumed."""
    tell()
    return await_parent()


def serve(host=HOST, port=0):
    """In a child: run a server, and tell its address."""
    with RendezvousServer(host, port) as server:
        tell(server.address)
        await_parent()


def status(where):
    address = where if isinstance(where, str) else f"{HOST}:{where}"
    return server_status(address, DEADLINE)


def _waiting_calls(where):
    try:
        groups = status(where)
    except RendezvousError:
        return []
    return [wait["call"] for each in groups for m in each["members"] for wait in m["waiting"]]


def await_waiters(where, count):
    """Return once the server at an address or port knows of `count` waiting calls."""
    eventually(lambda: len(_waiting_calls(where)) >= count)


def await_call(where, *calls):
    eventually(lambda: set(calls) <= set(_waiting_calls(where)))


def freeze(child):
    def stopped():
        threads = Path(f"/proc/{child.pid}/task").glob("*/stat")
        return all(each.read_text().rpartition(") ")[2][0] == "T" for each in threads)

    child.signal(signal.SIGSTOP)
    eventually(stopped)


def await_sleep(child):
    """Return once its main thread has been blocked for some time, where no server can say so."""
    stat, seen = Path(f"/proc/{child.pid}/stat"), []

    def asleep():
        seen.append(stat.read_text().rpartition(") ")[2][0] == "S")
        return sum(seen) >= 10

    eventually(asleep)


def on_servers_thread(running, function, *args):
    """Only that thread may use the one connection that its store has."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(function(*args))
        except Exception as error:
            outcome.set_exception(error)

    running._post(run)
    return outcome.result(DEADLINE)


class _PrivateStore:
    _COUNT_KEYS = b"\7"  # GETNUMKEYS in torch's TCPStoreBackend.hpp

    def __init__(self, running):
        self._running = running

    def num_keys(self, write_back=True):
        """By torch's own count, usually once it has been given all that the server holds."""

        def ask(client):
            if write_back:
                self._running._loop.coordinator.shared.storage.write_back()
            client._discard_expected()
            client._send(self._COUNT_KEYS)
            return struct.unpack("=Q", client._read(8))[0]

        return on_servers_thread(self._running, ask, self._running.store.client)


def store_of(server):
    """The TCPStore of a `RendezvousServer`, or of the server that this process runs on a port."""
    if isinstance(server, RendezvousServer):
        return _PrivateStore(server._server)
    (running,) = (each for each in _running() if each.endpoint.port == server)
    return _PrivateStore(running)


def is_listening(port, host=HOST):
    try:
        socket.create_connection((host, port), DEADLINE).close()
    except (ConnectionRefusedError, ConnectionResetError):  # reset: it closed as we connected
        return False
    return True


def listeners():
    """The (ip, port) of this process's listening sockets, as the kernel lists them."""
    links = [Path(entry.path) for entry in os.scandir("/proc/self/fd")]
    own = {os.readlink(link) for link in links if link.is_symlink()}
    found = set()
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for row in map(str.split, Path("/proc/self/net", table).read_text().splitlines()[1:]):
            if row[3] == "0A" and f"socket:[{row[9]}]" in own:
                ip, port = row[1].split(":")
                words = [int(ip[at : at + 8], 16) for at in range(0, len(ip), 8)]
                packed = struct.pack(f"={len(words)}I", *words)
                found.add((socket.inet_ntop(family, packed), int(port, 16)))
    return found


def expect(outcome, kind, ranks=None, *phrases):
    """Check what `caught` returned."""
    error = outcome.error
    assert type(error) is kind, repr(error)
    assert ranks is None or error.ranks == ranks, repr(error)
    for phrase in phrases:
        assert phrase in str(error)


def fails(kind, function, *args, **kwargs):
    outcome = caught(function, *args, **kwargs)
    expect(outcome, kind)
    return outcome.error


def timed(function, *args):
    began = time.monotonic()
    function(*args)
    return time.monotonic() - began


def connect(rank, size, port, backend, timeout=DEADLINE):
    group = StatelessProcessGroup.create(HOST, port, rank, size, timeout=DEADLINE)
    comm = PyNcclCommunicator(group, "cpu", backend=backend)
    comm._backend.seconds = float(timeout)  # a short one need not cover starting up
    return comm
