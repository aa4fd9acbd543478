"""A signal's exception may land between any two steps of a call."""

import contextlib
import random
import signal

import pytest

from stateless_pg import PyNcclCommunicator


class Alarm(Exception):
    pass


def ring(*_):
    raise Alarm


@pytest.mark.ranks(1)
def test_it_never_leaves_the_communicator_waiting_for_itself(group):
    comm, moments = PyNcclCommunicator(group, "cpu", timeout=1), random.Random(0)
    signal.signal(signal.SIGALRM, ring)
    for _ in range(300):
        with contextlib.suppress(Alarm):
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 3e-4))
            while True:
                comm.synchronize()
        assert not comm._backend.lock.locked()
