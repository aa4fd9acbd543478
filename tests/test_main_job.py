"""Two overlapping groups exchange objects and all-reduce, and nobody closes anything."""

import os
import subprocess
import sys

import pytest
import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.testing import get_open_port
from tests.support import HOST, Crowd, results

_kept = []


def job(rank, ports, keep=False):
    groups = [StatelessProcessGroup.create(HOST, ports[0], rank, 4)]
    if rank < 3:
        groups.append(StatelessProcessGroup.create(HOST, ports[1], rank, 3))
    for group in groups:
        assert group.broadcast_obj("hello" if rank == 2 else None, src=2) == "hello"
        sent = group.broadcast_obj(torch.arange(5.0) if rank == 2 else None, src=2)
        assert torch.equal(sent, torch.arange(5.0))
        assert group.all_gather_obj(rank) == list(range(group.world_size))
        group.barrier()
    comms = [PyNcclCommunicator(group, "cpu") for group in groups]
    tensor = torch.tensor([rank])
    for comm in comms:
        assert comm.all_reduce(tensor) is tensor
    assert tensor.dtype is torch.int64 and not torch.distributed.is_initialized()
    if keep:  # until the process exits, rather than until this returns
        _kept.append(comms)
    return tensor.item()


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("start_method", "rounds"),
    [
        ("fork", 10),
        *(pytest.param(*x, marks=pytest.mark.long) for x in [("fork", 200), ("spawn", 5)]),
    ],
)
def test_the_job_is_right_and_silent_every_time(start_method, rounds, capfd):
    ports = get_open_port(), get_open_port()
    for number in range(rounds):
        with Crowd() as crowd:
            ranks = crowd.ranks(job, 4, ports, number % 2, start_method=start_method)
            assert results(ranks, 60) == [18, 18, 18, 6]
    assert capfd.readouterr() == ("", "")


def test_importing_the_package_changes_nothing():
    script = """
import os, signal, threading, torch
def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    return dict(os.environ), handlers, threading.active_count(), torch.cuda.is_initialized()
before = state()
import stateless_pg, stateless_pg.testing, sys
assert state() == before and "pytest" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60, env=os.environ)
