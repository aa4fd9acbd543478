"""Ctrl-C in the middle of making or closing something leaves nothing open."""

import gc

import pytest
import torch

from stateless_pg import ClosedError, PeerLostError, PyNcclCommunicator
from stateless_pg._comm.backends.gloo import backend as gloo
from stateless_pg._core.failure import EXITING, Failure
from stateless_pg._group.client.data import DataLine
from stateless_pg._group.client.member import Member
from stateless_pg._nccl.handle import Handle
from tests.support import await_parent, caught, eventually, holdings, tell
from tests.support.groups import create, expect, fails


def interrupt_next_call(owner, name):
    original = getattr(owner, name)

    def interrupted(*arguments):
        setattr(owner, name, original)
        raise KeyboardInterrupt

    setattr(owner, name, interrupted)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_an_interrupted_destroy_leaves_nothing(group, backend):
    before = holdings()
    comm = PyNcclCommunicator(group, "cpu", backend=backend)
    comm.all_reduce(torch.ones(1))
    interrupt_next_call(*{"shm": (Handle, "release"), "gloo": (gloo, "sever")}[backend])
    fails(KeyboardInterrupt, comm.destroy)
    gc.collect()  # the traceback's frames hold Gloo
    eventually(lambda: holdings() == before)
    group.barrier()


def test_a_rank_that_is_interrupted_just_as_it_has_joined_is_not_waited_for(crowd, port):
    def job(rank):
        if rank == 0:
            return caught(create(port, rank, 2).barrier, 5)
        interrupt_next_call(Member, "__init__")
        fails(KeyboardInterrupt, create, port, rank, 2)
        gc.collect()
        return await_parent()

    expect(crowd.ranks(job, 2)[0].result(), PeerLostError, [1])


def test_an_interrupted_close_still_tells_the_peers(crowd, port):
    def job(rank):
        group = create(port, rank, 2)
        if rank == 0:
            return caught(group.barrier, 5)
        interrupt_next_call(DataLine, "close")
        tell(caught(group.close))
        return await_parent()

    waiter, leaver = crowd.ranks(job, 2)
    expect(leaver.hear(), KeyboardInterrupt)
    expect(waiter.result(), PeerLostError, [1], "closed the group")


@pytest.mark.ranks(2)
def test_a_rank_that_begins_to_exit_during_a_split_is_a_lost_peer_to_the_others(group):
    def exiting(*_):
        raise Failure(EXITING)

    if group.rank == 1:
        group._derive = exiting
        fails(ClosedError, group.split, 0)
    else:
        expect(caught(group.split, 0), PeerLostError, [1])
