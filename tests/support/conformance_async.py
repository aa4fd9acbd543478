"""What every backend must do with `async_op=True`."""

import asyncio

import pytest
import torch

from stateless_pg import Work
from tests.support.conformance import blank, numbers, same, total

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def own(comm, *shape):
    return numbers(comm.rank, *shape).to(comm.device)


def neighbours(comm):
    return (comm.rank - 1) % comm.world_size, (comm.rank + 1) % comm.world_size


@check
def every_call_gives_the_plain_calls_result_when_all_are_in_flight(comm):
    ranks, last = comm.world_size, comm.world_size - 1
    sizes = [(rank + 1) % 3 for rank in range(ranks)]
    rows, mine = sum(sizes), sizes[comm.rank]
    taken, sent = sizes, [mine] * ranks
    for width in (3, 40_000):
        # The shapes of the output and the input, and the call.
        calls = [
            (1, 1, lambda o, i, **k: comm.all_reduce(i, o, "max", **k)),
            (1, 1, lambda o, i, **k: comm.all_reduce(i, op="avg", **k)),
            (1, 1, lambda o, i, **k: comm.outplace_all_reduce(i, **k)),
            (1, 1, lambda o, i, **k: comm.broadcast(i, last, **k)),
            (1, 1, lambda o, i, **k: comm.reduce(o, i, last, **k)),
            (ranks, 1, comm.all_gather),
            (ranks, 1, comm.gather),
            (1, ranks, comm.scatter),
            (1, ranks, comm.reduce_scatter),
            (ranks, ranks, comm.all_to_all),
            (rows, mine, lambda o, i, **k: comm.all_gatherv(o, i, sizes, **k)),
            (mine, rows, lambda o, i, **k: comm.reduce_scatterv(o, i, sizes, **k)),
            (rows, mine * ranks, lambda o, i, **k: comm.all_to_all_single(o, i, taken, sent, **k)),
        ]
        plain, later = [
            [(blank(comm, o, width, 2)[..., 0], own(comm, i, width)) for o, i, _ in calls]
            for _ in range(2)
        ]
        returned = [call(*pair) for (*_, call), pair in zip(calls, plain, strict=True)]
        works = [call(*pair, async_op=True) for (*_, call), pair in zip(calls, later, strict=True)]
        for index in reversed(range(len(calls))):
            assert isinstance(works[index], Work)
            result = works[index].wait()
            for got, expected in zip(later[index], plain[index], strict=True):
                assert torch.equal(got, expected), index
            assert result is works[index].wait()
            assert result is returned[index] is None or torch.equal(result, returned[index])
        comm.synchronize()
        assert all(work.is_completed() for work in works)


@check
def calls_take_effect_in_the_order_made(comm):
    ranks = comm.world_size
    for view in (lambda base: base.view(-1), lambda base: base.t()):
        base, gathered = own(comm, 300, 200), blank(comm, ranks, 300, 200)
        comm.all_reduce(view(base), async_op=True)
        comm.all_reduce(view(base), async_op=True)
        comm.all_gather(gathered, base)  # a plain call comes after them too
        same(comm, gathered, (total(comm, 300, 200) * ranks).expand(ranks, -1, -1))


@check
def a_tensor_that_is_being_received_may_be_passed_on_at_once(comm):
    tensor, works = own(comm, 300_000), []
    if comm.rank:
        works.append(comm.recv(tensor, comm.rank - 1, async_op=True))
    if comm.rank < comm.world_size - 1:
        works.append(comm.send(tensor, comm.rank + 1, async_op=True))
    works.append(comm.all_reduce(tensor, async_op=True))
    assert works[-1].wait(timeout=60) is tensor
    same(comm, tensor, numbers(0, 300_000) * comm.world_size)


@check
def sends_and_receives_may_cross(comm):
    left, right = neighbours(comm)
    if left == comm.rank:
        with pytest.raises(ValueError, match="itself"):
            comm.send(own(comm, 1), right, async_op=True)
        return
    for count in (0, 4, 3_000_000):
        for receives_first in (False, True):
            outs = [blank(comm, count) for _ in range(2)]
            calls = [(comm.send, own(comm, count) + n, right) for n in range(2)]
            calls += [(comm.recv, out, left) for out in outs]
            calls = calls[2:] + calls[:2] if receives_first else calls
            for work in [call(tensor, peer, async_op=True) for call, tensor, peer in calls]:
                assert work.wait() is None
            for n, out in enumerate(outs):
                same(comm, out, numbers(left, count) + n)
        out = blank(comm, count)
        work = comm.recv(out, left, async_op=True)
        comm.send(own(comm, count), right)
        work.wait()
        same(comm, out, numbers(left, count))


@check
def a_group_gives_a_work_for_each_call_and_a_batch_one_for_all(comm):
    left, right = neighbours(comm)
    out, summed = blank(comm, 300_000), own(comm, 5)
    with comm.grouped():
        works = [comm.send(own(comm, 300_000), right, async_op=True)]
        works += [comm.recv(out, left, async_op=True), comm.all_reduce(summed, async_op=True)]
        with pytest.raises(ValueError, match="group_end"):
            works[0].wait()
    assert [work.wait() is summed for work in works] == [False, False, True]
    same(comm, out, numbers(left, 300_000))
    same(comm, summed, total(comm, 5))

    batch = [("send", own(comm, 300_000), left), ("recv", out, right)]
    assert comm.batch_isend_irecv(batch, async_op=True).wait() is None
    same(comm, out, numbers(right, 300_000))
    assert comm.batch_isend_irecv([], async_op=True).is_completed()

    with pytest.raises(KeyError), comm.grouped():
        work = comm.all_reduce(summed, async_op=True)
        raise KeyError("no such layer")
    with pytest.raises(ValueError, match=r"never ran.*no such layer"):
        work.wait()
    same(comm, summed, total(comm, 5))


@check
def works_can_be_awaited_together(comm):
    async def reduce_all():
        works = [comm.all_reduce(own(comm, count), async_op=True) for count in (1, 70_000, 3)]
        return await asyncio.gather(*works, comm.barrier(async_op=True))

    *sums, nothing = asyncio.run(reduce_all())
    assert nothing is None
    for got in sums:
        same(comm, got, total(comm, len(got)))


@check
def the_caller_may_drop_its_tensors_and_its_work(comm):
    out = blank(comm, 300_000)
    comm.all_reduce(own(comm, 300_000), out, async_op=True)
    squatters = [blank(comm, 300_000) for _ in range(3)]
    same(comm, out, total(comm, 300_000))
    assert all((each == -1).all() for each in squatters)
