"""Seeded mixes of calls, which each rank makes and waits for in ways of its own."""

import random

import pytest
import torch
import torch.distributed as dist

from tests.integrations.torch_backend.support import on_each_backend, start

SIZE = 3


def _all_reduce(own, every, to, of, async_op):
    every[:, to] = every[:, to].amax(0)
    return dist.all_reduce(own[to], dist.ReduceOp.MAX, async_op=async_op)


def _all_gather(own, every, to, of, async_op):
    every[:, to] = every[:, of, 0].clone()
    return dist.all_gather(list(own[to]), own[of, 0], async_op=async_op)


def _all_to_all(own, every, to, of, async_op):
    every[:, to] = every[:, of].transpose(0, 1).clone()
    return dist.all_to_all(list(own[to]), list(own[of]), async_op=async_op)


def _reduce_scatter(own, every, to, of, async_op):
    every[:, to, 0] = every[:, of].sum(0)
    return dist.reduce_scatter(own[to, 0], list(own[of]), async_op=async_op)


def _round(rank, shared, private):
    """Each collective also does to `every` what it should do to all the ranks' tensors."""
    every = torch.arange(SIZE * 3 * SIZE * 2).view(SIZE, 3, SIZE, 2)
    own, calls, inbox = every[rank].clone(), [], {}
    for tag in range(shared.randrange(8)):
        src, dst, count = *shared.choices(range(SIZE), k=2), shared.choice([0, 1, 100_000])
        if src == rank:
            calls.append((dist.isend, torch.full((count,), tag + 1.0), dst, None, tag))
        if dst == rank:
            inbox[tag] = torch.zeros(count)
            calls.append((dist.irecv, inbox[tag], private.choice([src, None]), None, tag))
    calls += [None] * shared.randrange(6)
    private.shuffle(calls)
    works = []
    for call in calls:
        if call is None:
            function = shared.choice([_all_reduce, _all_gather, _all_to_all, _reduce_scatter])
            call = function, own, every, *shared.sample(range(3), 2), private.random() < 0.7
        if work := call[0](*call[1:]):
            works.append(work.get_future() if private.random() < 0.4 else work)
    for work in private.sample(works, len(works)):
        work.wait()
    assert torch.equal(own, every[rank])
    assert all((tensor == tag + 1).all() for tag, tensor in inbox.items())
    dist.barrier()


@on_each_backend
@pytest.mark.parametrize("rounds", [15, pytest.param(150, marks=pytest.mark.long)])
@pytest.mark.ranks(SIZE)
def test_calls_take_effect_in_order_and_transfers_find_their_tags(group, backend, rounds):
    rank, _ = start(group, backend)
    shared, private = random.Random(rounds), random.Random(rank)
    for _ in range(rounds):
        _round(rank, shared, private)
