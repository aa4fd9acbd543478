"""Communicators that take their ranks to be on several hosts, though all are on loopback."""

import threading

import pytest

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg._comm.backends.gloo.hosts import Hosts
from stateless_pg._comm.setup.compatibility import RankInfo
from tests.support import DEADLINE, HOST

#: Each rank's host. Of three ranks, "mixed" has two and one, and "mixed, 0 alone" one and two.
LAYOUTS = {
    "mixed": lambda rank, size: rank * 2 // size,
    "mixed, 0 alone": lambda rank, size: (rank + 1) // 2,
    "mixed, dealt": lambda rank, size: rank % 2,
}
#: For a suite of faults, whose runs on it would not fit in `make test`.
CPU_BACKENDS = ["shm", "gloo", pytest.param("mixed", marks=pytest.mark.long)]

_pretence = threading.local()  # ranks may be threads
_local = RankInfo.local
_are_mixed = Hosts.are_mixed.fget


def _local_elsewhere(options):
    info = _local(options)
    info.memory += getattr(_pretence, "host", "")
    return info


RankInfo.local = _local_elsewhere
# So that tests of two ranks run the leaders' code too.
Hosts.are_mixed = property(lambda hosts: hasattr(_pretence, "host") or _are_mixed(hosts))


def communicator(group, backend, **options):
    """`backend` may also be one of `LAYOUTS`. Such a communicator's `backend` is "gloo"."""
    if backend not in LAYOUTS:
        return PyNcclCommunicator(group, "cpu", backend=backend, **options)
    ours = hasattr(group, "world_size")
    place = (group.rank, group.world_size) if ours else (group.rank(), group.size())
    _pretence.host = f" on host {LAYOUTS[backend](*place)}"
    try:
        return PyNcclCommunicator(group, "cpu", **options)
    finally:
        del _pretence.host


def connect(rank, size, port, backend, timeout=None):
    """As `groups.connect`."""
    group = StatelessProcessGroup.create(HOST, port, rank, size, timeout=DEADLINE)
    comm = communicator(group, backend)
    comm._backend.seconds = float(timeout or DEADLINE)  # a short one need not cover starting up
    return comm
