"""A source that gathers on our own groups is not begun again until its other ranks know."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stateless_pg import AbortedError, MismatchError, PyNcclCommunicator, StatelessProcessGroup
from stateless_pg.integrations.torch_distributed import to_process_group
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.support import caught
from tests.support.weights import assert_same, layers


def by_group(trainers):
    return lambda shard: torch.cat(trainers.all_gather_obj(shard))


def by_communicator(trainers):
    def gather(shard):
        comm.all_gather(whole := torch.empty(64), shard)
        return whole

    comm = PyNcclCommunicator(trainers, "cpu")
    return gather


def by_torch_group(trainers):
    def gather(shard):
        theirs.allgather([parts := [torch.empty(32), torch.empty(32)]], [shard]).wait()
        return torch.cat(parts)

    theirs = to_process_group(trainers, "gloo")
    return gather


def gathered(gather, rank):
    return ((name, gather(tensor.chunk(2)[rank])) for name, tensor in layers().items())


def fail_half_way(comm, source):
    if comm.rank == 0:
        assert type(caught(send_weights, comm, source, bucket_bytes=512).error) is AbortedError
    else:
        next(recv_weights(comm))
    return PyNcclCommunicator(comm.group.shrink(), "cpu")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("way", [by_group, by_communicator, by_torch_group])
def test_a_retry_waits_for_a_collective_with_the_trainers_and_not_the_receivers(group, way):
    """Ranks 0 and 1 train, and rank 2 receives."""
    source = None
    if group.rank != 2:
        gather = way(trainers := group.subgroup([0, 1]))
        source = gathered(gather, group.rank)
    if group.rank == 1:
        list(source)
    else:
        parent = StatelessProcessGroup.join(group.address, "workers", 2, group.rank // 2)
        twin, second = parent.subgroup([1, 0]), PyNcclCommunicator(group.subgroup([0, 2]), "cpu")
        comm = fail_half_way(PyNcclCommunicator(parent.subgroup([0, 1]), "cpu"), source)
        new = StatelessProcessGroup.join(group.address, "new", 2, comm.rank)
        for each in (parent, twin, comm.group, new):
            each.barrier()
        if comm.rank == 0:
            send_weights(second, layers(1))
            with pytest.raises(ValueError, match="those have not been told"):
                send_weights(comm, gathered(gather, 0))
        else:
            dict(recv_weights(second))
    if group.rank == 2:
        assert_same(dict(recv_weights(comm)), layers())
    else:
        trainers.broadcast_obj("again", 0)
        source = gathered(gather, group.rank)
        list(source) if group.rank else send_weights(comm, source)
    group.barrier()


@pytest.mark.ranks(3)
def test_trainers_that_have_left_the_group_that_gathered_may_begin_again(group):
    def source():
        return gathered(by_group(trainers), group.rank) if group.rank != 2 else None

    trainers = group.subgroup([0, 1]) if group.rank != 2 else None
    if group.rank == 1:
        list(source())
    else:
        comm = fail_half_way(PyNcclCommunicator(group.subgroup([0, 2]), "cpu"), source())
    if group.rank == 2:
        assert_same(dict(recv_weights(comm)), layers())
    else:
        old, trainers = trainers, group.subgroup([0, 1])
        old.close()
        list(source()) if group.rank else send_weights(comm, source())
    group.barrier()


@pytest.mark.ranks(2)
def test_another_threads_collectives_are_no_gathers_of_the_source(group):
    comm, other = (PyNcclCommunicator(group.subgroup(r), "cpu") for r in ([0, 1], [1, 0]))

    def elsewhere():
        other.all_reduce(torch.ones(1))
        other.group.barrier()

    def pairs():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(elsewhere).result()
        yield "w", torch.ones(2)

    if group.rank:
        elsewhere()
    for size in (3, 2):  # the first is refused
        with pytest.raises(MismatchError) if size == 3 else contextlib.nullcontext():
            if group.rank:
                assert recv_weights_into(comm, {"w": torch.zeros(size)}).tensors == 1
            else:
                send_weights(comm, pairs() if size == 3 else iter([("w", torch.ones(2))]))
