"""Each of torch's collectives gives what one process works out."""

import functools
import time
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

from stateless_pg import GroupTimeoutError, MismatchError
from stateless_pg.integrations.torch_distributed import _works
from tests.integrations.torch_backend.support import on_each_backend, start

same = functools.partial(assert_close, rtol=0, atol=0)
REDUCTIONS = [
    (ReduceOp.SUM, torch.add),
    (ReduceOp.PRODUCT, torch.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
    (ReduceOp.BAND, torch.bitwise_and),
    (ReduceOp.BOR, torch.bitwise_or),
    (ReduceOp.BXOR, torch.bitwise_xor),
]


def of(rank, rows=6):
    return torch.arange(rows * 2).view(rows, 2) * (rank + 2) + rank + 1


def blanks(tensors):
    return [torch.full_like(each, -1) for each in tensors]


@on_each_backend
@pytest.mark.parametrize("async_op", [False, True], ids=["plain", "async"])
@pytest.mark.ranks(3)
def test_every_collective_gives_the_right_values(group, backend, async_op):
    rank, size = start(group, backend)
    warnings.simplefilter("ignore", FutureWarning)  # of the names that all versions of torch have
    inputs, ragged = [of(r) for r in range(size)], [of(r, rows=r) for r in range(size)]
    total = sum(inputs)

    def call(function, first, *rest, **keywords):
        work = function(first, *rest, **keywords, async_op=async_op)
        assert work.wait() if async_op else work is None
        return first

    for op, fold in REDUCTIONS:
        expected = functools.reduce(fold, inputs)
        same(call(dist.all_reduce, of(rank), op), expected)
        same(call(dist.reduce, of(rank), 1, op), expected if rank == 1 else of(rank))
    assert_close(call(dist.all_reduce, of(rank).float(), ReduceOp.AVG), total / size)
    same(call(dist.all_reduce, of(rank).T), total.T)
    same(call(dist.all_reduce, of(rank) * 1j), total * 1j)
    same(call(dist.broadcast, of(rank), 2), of(2))
    same(call(dist.all_gather, blanks(inputs), of(rank)), inputs)
    same(call(dist.all_gather, blanks(ragged), ragged[rank]), ragged)
    same(call(dist.all_gather_into_tensor, of(0, 18), of(rank)), torch.cat(inputs))
    same(call(dist.reduce_scatter_tensor, of(0, 2), of(rank)), total.chunk(size)[rank])
    for rows in ([2, 2, 2], [1, 0, 5]):
        parts = list(of(rank).split(rows))
        same(call(dist.reduce_scatter, of(0, rows[rank]), parts), total.split(rows)[rank])
    gathered = blanks(inputs) if rank == 1 else None
    call(dist.gather, of(rank), gathered, 1)
    same(gathered, inputs if rank == 1 else None)
    same(call(dist.scatter, of(9), inputs if rank == 2 else None, 2), of(rank))
    shares = [each.chunk(size)[rank] for each in inputs]
    same(call(dist.all_to_all_single, of(9), of(rank)), torch.cat(shares))
    sent, got = [of(rank, r) for r in range(size)], [of(r, rank) for r in range(size)]
    same(call(dist.all_to_all, blanks(got), sent), got)
    uneven = of(9, size * rank), torch.cat(sent), [rank] * size, list(range(size))
    same(call(dist.all_to_all_single, *uneven), torch.cat(got))
    same(call(dist.all_reduce_coalesced, [of(rank), of(rank)[0]]), [total, total[0]])
    pairs = [[each, each[0]] for each in inputs]
    same(call(dist.all_gather_coalesced, [blanks(pair) for pair in pairs], pairs[rank]), pairs)
    call(dist.barrier, None)


@on_each_backend
@pytest.mark.ranks(2)
def test_objects_coalescing_and_functional_collectives(group, backend):
    rank, _ = start(group, backend)
    world, found = dist.group.WORLD, [None, None]
    dist.all_gather_object(found, {"rank": rank})
    assert found == [{"rank": 0}, {"rank": 1}]
    dist.gather_object("x" * rank, None if rank else found, 0)
    assert rank or found == ["", "x"]
    dist.scatter_object_list(found, ["a", "bb"] if rank else None, 1)
    assert found[0] == ["a", "bb"][rank]
    dist.broadcast_object_list(found := [rank, str(rank)], 1)
    assert found == [1, "1"]
    (dist.recv_object_list if rank else dist.send_object_list)(found := [rank], 1 - rank)
    assert found == [0]

    for device in (None, torch.device("cpu")):
        first, second, copied = of(rank), of(rank, 1), of(rank)
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            dist.all_reduce(first)
            dist.all_reduce(second)
            dist.broadcast(copied, 1)
        manager.wait()
        same([first, second, copied], [of(0) + of(1), of(0, 1) + of(1, 1), of(1)])

    summed = functional.all_reduce(of(rank), "sum", world)
    dist.all_reduce(summed)  # which has not been waited for
    same(summed + 0, 2 * (of(0) + of(1)))
    same(functional.all_gather_tensor(of(rank), 0, world) + 0, torch.cat([of(0), of(1)]))
    share = functional.reduce_scatter_tensor(of(rank), "sum", 0, world)
    same(share + 0, (of(0) + of(1)).chunk(2)[rank])
    swapped = functional.all_to_all_single(of(rank), None, None, world)
    same(swapped + 0, torch.cat([of(r).chunk(2)[rank] for r in (0, 1)]))


@on_each_backend
@pytest.mark.ranks(2)
def test_asynchronous_calls_return_at_once_and_take_effect_in_order(group, backend):
    rank, _ = start(group, backend)
    if rank:
        group.recv_obj(0)
    tensor, parts, share = of(rank), blanks([of(0), of(1)]), of(9)
    first = dist.all_reduce(tensor, async_op=True)
    future = dist.all_reduce(tensor, async_op=True).get_future().then(lambda f: f.value()[0] + 0)
    if not rank:
        assert not (first.is_completed() or future.done())
        group.send_obj(None, 1)
    total = 2 * (of(0) + of(1))
    same(future.wait(), total)
    # Each reads what the one before writes, and the lists go through buffers of the backend's.
    dist.all_gather(parts, tensor, async_op=True)
    dist.all_reduce(parts[1], async_op=True)
    dist.reduce_scatter(share, parts, async_op=True)
    dist.all_reduce(share)
    same(share, 6 * total)
    assert not dist.group.WORLD.engine.pending


@pytest.mark.parametrize("coalesced", [False, True])
@pytest.mark.ranks(2)
def test_an_uneven_gather_of_a_view_reads_it_in_its_turn(group, coalesced):
    rank, _ = start(group)
    tensor, parts = of(rank), blanks([of(0)[:2].T, of(0)[:3].T])
    if rank:
        time.sleep(0.3)
    dist.broadcast(tensor, 1, async_op=True)
    world, view = dist.group.WORLD, tensor[: 2 + rank].T
    if coalesced:
        world.allgather_coalesced([[part] for part in parts], [view]).wait()
    else:
        world.allgather([parts], [view]).wait()
    same(parts, [of(1)[:2].T, of(1)[:3].T])


@pytest.mark.ranks(2)
def test_a_call_does_not_ask_each_of_a_backlog_whether_it_has_ended(group):
    rank, _ = start(group)
    if rank:
        group.recv_obj(0)
    with mock.patch.object(_works, "task_of", wraps=_works.task_of) as asked:
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(100)]
    if not rank:
        group.send_obj(None, 1)
    assert all(work.result()[0].item() == 2 for work in works)
    assert asked.call_count <= 2 * len(works)


@pytest.mark.ranks(2)
def test_a_callback_that_waits_for_a_later_future_ends_at_the_timeout(group):
    others = group.subgroup([0, 1])
    rank, _ = start(group, seconds=2)
    if rank:
        others.barrier()
    futures = [dist.all_reduce(of(rank), async_op=True).get_future() for _ in range(3)]
    if not rank:
        first = futures[0].then(lambda _: second.wait())
        second = futures[1].then(lambda _: futures[2].wait())
        others.barrier()
        same(first.wait()[0], of(0) + of(1))
    others.barrier()
    with pytest.raises(GroupTimeoutError, match="rank 0, a future's callback"):
        dist.barrier()


@pytest.mark.ranks(3)
def test_sparse_tensors_are_summed_and_their_shapes_compared(group):
    rank, size = start(group)

    def dense(r):
        return of(r) * (torch.arange(6) < 2 * r)[:, None]

    for sparse_dim in (1, 2):
        dist.all_reduce(tensor := dense(rank).to_sparse(sparse_dim))
        same(tensor.to_dense(), sum(map(dense, range(size))))
    with pytest.raises(MismatchError, match=r"shape \[2\].*rank 2's has shape \[3\]"):
        dist.all_reduce(torch.ones(2 + rank // 2).to_sparse())


@pytest.mark.ranks(2)
def test_what_it_lacks_is_refused_by_name_and_breaks_nothing(group):
    rank, _ = start(group)
    world, tensor = dist.group.WORLD, torch.ones(2)
    patient = dist.BarrierOptions()
    patient.timeout = timedelta(days=1)
    lacking = {
        "PREMUL_SUM": lambda: dist.all_reduce(tensor, dist._make_nccl_premul_sum(2.0)),
        "BXOR": lambda: dist.reduce_scatter(of(0), [of(0), of(1)], ReduceOp.BXOR),
        "MAX of sparse": lambda: dist.all_reduce(tensor.to_sparse(), ReduceOp.MAX),
        "2 tensors": lambda: world.allreduce([tensor, tensor]),
        "monitored_barrier": world.monitored_barrier,
        "longer than its group's": lambda: world.barrier(patient),
        "split_group": lambda: world.split_group([0]),
    }
    for name, call in lacking.items():
        with pytest.raises(NotImplementedError, match=f"'stateless' has no .*{name}"):
            call()
    with pytest.raises(ValueError, match="3 tensors for 2 ranks"):
        dist.all_gather([tensor] * 3, tensor)
    with pytest.raises(TypeError, match="the op must be"):
        world.allreduce(tensor, "max")
    dist.all_reduce(tensor)
    world.allreduce(tensor, ReduceOp.MAX).wait()
    assert tensor.tolist() == [2, 2]

    if rank == 0:  # alone, so that its next call must not pair with the other's first
        with pytest.raises(ValueError, match="3 tensors"):
            dist.all_gather([tensor] * 3, tensor)
    with pytest.raises(MismatchError):
        dist.all_reduce(tensor)
