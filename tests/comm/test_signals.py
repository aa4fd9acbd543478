"""A signal's exception may land between any two steps of a call."""

import contextlib
import random
import signal

import pytest

from stateless_pg import AbortedError, PyNcclCommunicator
from stateless_pg._codec import decoder


class Alarm(Exception):
    pass


def ring(*_):
    raise Alarm


@pytest.mark.ranks(1)
@pytest.mark.parametrize("call", ["synchronize", "barrier"])
def test_the_next_call_works_or_fails_at_once_and_everything_is_freed(group, call):
    moments = random.Random(0)
    signal.signal(signal.SIGALRM, ring)
    for _ in range(60):
        with group.subgroup([0]) as own:
            comm = PyNcclCommunicator(own, "cpu")
            repeated = comm.synchronize if call == "synchronize" else own.barrier
            with contextlib.suppress(Alarm):
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 3e-4))
                while True:
                    repeated()
            assert not comm._backend.lock.locked()
            with contextlib.suppress(AbortedError):
                own.barrier(timeout=5)


@pytest.mark.ranks(1)
def test_a_message_that_is_lost_to_one_breaks_the_group(group, monkeypatch):
    group.send_obj(("first",), 0)
    group.send_obj("second", 0)
    monkeypatch.setattr(decoder, "_unpack", ring)
    with pytest.raises(ValueError, match="Alarm"):
        group.recv_obj(0)
    with pytest.raises(AbortedError):
        group.recv_obj(0)
