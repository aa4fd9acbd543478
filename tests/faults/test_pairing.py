"""A call never pairs with the wrong call of another rank, after a refusal or across threads."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stateless_pg import MismatchError, PyNcclCommunicator, register_type
from stateless_pg import _codec as codec
from stateless_pg._core import tensors
from stateless_pg.integrations.torch_distributed import to_process_group
from tests.support import caught, eventually
from tests.support.cuda_stand_in import communicator
from tests.support.groups import expect, fails

BACKENDS = pytest.mark.parametrize("backend", ["shm", "gloo", "nccl"])


def fresh(group):
    return group.subgroup(range(group.world_size))


def in_block(comm, tensor):
    with comm.grouped():
        comm.all_reduce(torch.ones(1))
        comm.all_reduce(tensor)


#: Each takes a tensor, or None to be refused.
TENSOR_CALLS = [
    lambda comm, t: comm.all_reduce(t),
    lambda comm, t: comm.all_reduce(torch.ones(2), out_tensor=3 if t is None else t),
    lambda comm, t: comm.all_reduce(torch.ones(2), op="mean" if t is None else "max"),
    lambda comm, t: comm.all_reduce(torch.ones(2), stream=7 if t is None else None),
    lambda comm, t: comm.outplace_all_reduce(t),
    lambda comm, t: comm.broadcast(t, 0),
    lambda comm, t: comm.all_gather(torch.zeros(4), t),
    lambda comm, t: comm.all_to_all(torch.zeros(2), t),
    lambda comm, t: comm.send(t, 0) if comm.rank else comm.recv(t, 1),
    lambda comm, t: comm.recv(t, 0) if comm.rank else comm.send(t, 1),
    lambda comm, t: comm.batch_isend_irecv([(("recv", "send")[comm.rank], t, 1 - comm.rank)]),
    in_block,
]


@pytest.mark.ranks(2)
@BACKENDS
def test_no_tensor_call_pairs_across_a_refusal_on_one_rank(group, backend):
    def attempt(comm, call):
        call(comm, torch.full((2,), 10.0 if group.rank else 1.0))
        comm.synchronize()

    for call in TENSOR_CALLS:
        with communicator(fresh(group), backend, blind=True) as comm:
            if group.rank:
                assert isinstance(caught(call, comm, None).error, TypeError | ValueError)
            expect(caught(attempt, comm, call), MismatchError, [0, 1], "refused")


@pytest.mark.ranks(2)
@BACKENDS
def test_a_refusal_on_every_rank_leaves_the_communicator_usable(group, backend):
    with communicator(group, backend) as comm:
        for call in TENSOR_CALLS:
            assert isinstance(caught(call, comm, None).error, TypeError | ValueError)
            for _ in range(2):
                call(comm, torch.ones(2))
            assert comm.all_reduce(torch.tensor([group.rank + 1])).item() == 3
            comm.synchronize()


@pytest.mark.ranks(3)
@BACKENDS
def test_so_does_a_refused_send_to_each_neighbour_or_a_block_left_at_different_points(
    group, backend
):
    right, left, room = (group.rank + 1) % 3, (group.rank - 1) % 3, torch.zeros(1)
    with communicator(group, backend) as comm:
        fails(TypeError, comm.send, None, right)
        with pytest.raises((TypeError, KeyError)), comm.grouped():
            for _ in range(group.rank):
                comm.all_reduce(room)
            comm.all_reduce(None) if group.rank else {}["missing"]
        comm.batch_isend_irecv([("send", room + group.rank, right), ("recv", room, left)])
        assert room.item() == left and comm.all_reduce(room).item() == 3
        comm.synchronize()


#: Each takes a flag that makes rank 1 refuse it.
GROUP_CALLS = [
    lambda g, bad: g.broadcast_obj(object() if bad else 1, 1),
    lambda g, bad: g.broadcast_obj(None, 2 if bad else 0),
    lambda g, bad: g.all_gather_obj(object() if bad else 1),
    lambda g, bad: g.gather_obj(object() if bad else 1, 0),
    lambda g, bad: g.scatter_obj([1] if bad else [1, 2], 1),
    lambda g, bad: g.barrier(timeout="soon" if bad else None),
    lambda g, bad: g.split(1.5 if bad else 0),
    lambda g, bad: g.all_reduce(None if bad else torch.ones(1)),
    lambda g, bad: g.broadcast(None if bad else torch.ones(1), 1),
    lambda g, bad: PyNcclCommunicator(g, "gpu" if bad else "cpu"),
    lambda g, bad: to_process_group(g, "mpi" if bad else "gloo"),
]


@pytest.mark.ranks(2)
def test_no_collective_of_the_group_pairs_across_a_refusal_on_one_rank(group):
    for call in GROUP_CALLS:
        with fresh(group) as each:
            if group.rank:
                assert isinstance(caught(call, each, True).error, TypeError | ValueError)
            expect(caught(call, each, False), MismatchError, [0, 1], "after 1 refused call")


@pytest.mark.ranks(2)
def test_nor_does_a_split_of_the_communicator(group):
    comm = PyNcclCommunicator(group, "cpu")
    if group.rank:
        fails(TypeError, comm.split, 1.5)
    expect(caught(comm.split, 0), MismatchError, [0, 1], "after 1 refused call")


@dataclasses.dataclass
class Unknown:
    step: int


@pytest.mark.ranks(2)
def test_a_broadcast_that_one_rank_could_not_decode_is_not_mistaken_for_the_next(group):
    if group.rank == 0:
        register_type(Unknown)
    for goes_on in (True, False):
        if group.rank == 0:
            group.broadcast_obj(Unknown(1), 0)
        else:
            fails(TypeError, group.broadcast_obj, None, 0)
        if goes_on:
            assert group.all_gather_obj(group.rank) == [0, 1]
    fails(MismatchError, group.broadcast_obj, "the second", 0)  # on rank 1, perhaps a retry


def overlap(group, call, is_pending):
    """Rank 0 makes `call` on two threads. Rank 1 comes later, with the second thread's value."""
    if group.rank == 0:
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(caught, call, 1.0)
            eventually(is_pending)
            outcomes = [caught(call, 100.0), first.result()]
    group.barrier()
    for outcome in [caught(call, 100.0)] if group.rank else outcomes:
        expect(outcome, MismatchError, [0], "two threads of rank 0")


@pytest.mark.ranks(2)
def test_collectives_of_one_group_from_two_threads_are_refused(group):
    each = fresh(group)
    overlap(group, each.all_gather_obj, each._member._collective_turn.locked)


@pytest.mark.ranks(2)
def test_even_while_the_first_is_only_encoding_or_staging(group, monkeypatch):
    for owner, name in ((codec, "encode"), (tensors, "copy")):
        each, real, inside = fresh(group), getattr(owner, name), []
        comm = PyNcclCommunicator(each, "cpu")

        def slowly(*given, real=real, inside=inside, each=each, **options):
            if threading.current_thread() is not threading.main_thread():
                inside.append(True)
                eventually(lambda: each._member.lifeline.cause)
            return real(*given, **options)

        def strided(value, comm=comm):
            comm.all_reduce(torch.full((4,), value)[::2])

        monkeypatch.setattr(owner, name, slowly)
        overlap(group, each.all_gather_obj if owner is codec else strided, inside.copy)


@pytest.mark.ranks(2)
@BACKENDS
def test_calls_that_would_race_on_one_communicator_are_refused(group, backend):
    for call in (
        lambda comm, value: comm.all_reduce(torch.tensor([value])),
        lambda comm, value: comm.all_reduce(torch.full((4,), value)[::2]),
        lambda comm, value: (comm.recv if comm.rank else comm.send)(
            torch.tensor([value]), 1 - comm.rank
        ),
    ):
        with communicator(fresh(group), backend) as comm:
            overlap(group, lambda value: call(comm, value), comm._backend.lock.locked)  # noqa: B023


@pytest.mark.ranks(2)
def test_threads_that_take_turns_or_use_other_lanes_are_not(group):
    comm, room = PyNcclCommunicator(group, "cpu"), torch.zeros(1)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(4):
            assert pool.submit(comm.all_reduce, torch.ones(1)).result().item() == 2
            pool.submit(group.barrier).result()
        if group.rank:
            group.recv_obj(0)
            comm.send(torch.ones(1), 0)
        else:
            receiving = pool.submit(comm.recv, room, 1)
            eventually(comm._backend.lock.locked)
            threading.Timer(0.1, group.send_obj, (None, 1)).start()
        assert comm.all_reduce(torch.ones(1)).item() == 2
    assert group.rank or (receiving.result(), room.item()) == (None, 1)
