"""The group's calls with `async_op=True`: their results, their order, and giving up a wait."""

import asyncio
import dataclasses
import gc
import random
import threading

import numpy as np
import pytest

from stateless_pg import GroupTimeoutError, Work, register_type
from stateless_pg._work import task_of
from tests.support import eventually
from tests.support.groups import await_call, fails

LARGE = bytes(range(256)) * 12_000


def background_threads():
    names = ("stateless-pg-lane", "stateless-pg-inbox")
    return [thread for thread in threading.enumerate() if thread.name in names]


@pytest.mark.ranks(1, 3)
def test_every_call_gives_what_its_plain_form_does_whatever_order_they_are_waited_in(group):
    rank, ranks, last = group.rank, range(group.world_size), group.world_size - 1
    after, before = (rank + 1) % len(ranks), (rank - 1) % len(ranks)
    for body in (b"", LARGE):
        everyone = [(r, body) for r in ranks]
        calls = [
            (group.recv_obj(before, async_op=True), everyone[before]),
            (group.recv_obj(None, async_op=True), (before, "second")),
            (group.broadcast_obj(everyone[rank], last, async_op=True), everyone[last]),
            (group.all_gather_obj(everyone[rank], async_op=True), everyone),
            (group.gather_obj(everyone[rank], 0, async_op=True), None if rank else everyone),
            (group.scatter_obj(everyone, last, async_op=True), everyone[rank]),
            (group.send_obj(everyone[rank], after, async_op=True), None),
            (group.send_obj("second", after, async_op=True), None),
            (group.barrier(async_op=True), None),
        ]
        random.Random(rank).shuffle(calls)
        for work, expected in calls:
            assert type(work) is Work and work.wait() == expected
            assert work.is_completed() and work.wait(0) == expected


@pytest.mark.ranks(3)
def test_plain_and_asynchronous_calls_pair_up_in_the_order_made(group):
    rng, after, before = random.Random(group.rank), (group.rank + 1) % 3, (group.rank - 1) % 3
    got = []
    for n in range(150):
        group.send_obj(n, after, async_op=rng.random() < 0.7)
        got.append(group.broadcast_obj(n, n % 3, async_op=rng.random() < 0.7))
        if rng.random() < 0.5:
            got.append(group.recv_obj(before, async_op=rng.random() < 0.7))
        else:
            got.append(group.recv_obj(None, async_op=rng.random() < 0.7))
    got = [each.wait() if isinstance(each, Work) else each for each in got]
    assert got[::2] == list(range(150))
    assert all(each in (n, (before, n)) for n, each in enumerate(got[1::2]))


@pytest.mark.ranks(2)
def test_calls_go_on_while_the_caller_makes_none(group):
    if group.rank:
        group.send_obj(group.all_gather_obj(group.recv_obj(0)), 0)
        return group.store.set("done", "")
    group.send_obj("ping", 1, async_op=True)
    group.all_gather_obj("own", async_op=True)
    work = group.recv_obj(1, async_op=True)
    group.store.wait(["done"])
    eventually(lambda: not background_threads())
    assert work.is_completed() and work.wait() == ["own", "ping"]


@pytest.mark.ranks(2)
def test_an_object_may_be_changed_as_soon_as_the_call_returns(group):
    obj = {"array": np.ones(1 << 18), "bytes": bytearray(LARGE), "list": [1]}
    if group.rank == 0:
        works = [group.barrier(async_op=True), group.broadcast_obj(obj, 0, async_op=True)]
        works += [group.send_obj(obj, 1, async_op=True) for _ in range(3)]
        obj["array"][:] = 0
        obj["bytes"][:] = b"shorter"
        obj["list"].clear()
        group.store.set("changed", "")
        return [work.wait() for work in works]
    group.store.wait(["changed"])
    group.barrier()
    for got in [group.broadcast_obj(None, 0), *(group.recv_obj(0) for _ in range(3))]:
        assert got["array"].all() and (got["bytes"], got["list"]) == (LARGE, [1])


@pytest.mark.ranks(2)
def test_sends_that_cross_and_wait_for_room_do_not_deadlock(group, little_room):
    peer = 1 - group.rank
    sends = [group.send_obj((n, LARGE), peer, async_op=True) for n in range(3)]
    if group.rank == 0:
        await_call(group.address, "send_obj(dst=0)", "send_obj(dst=1)")
        group.store.set("both wait", "")
    group.store.wait(["both wait"])
    assert [group.recv_obj(peer)[0] for _ in sends] == [0, 1, 2]
    assert [send.wait() for send in sends] == [None] * 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("async_op", [False, True])
def test_a_collective_ends_only_after_the_sends_made_before_it(group, async_op, little_room):
    if group.rank == 0:
        sends = [group.send_obj(LARGE, 1, async_op=True) for _ in range(2)]
        if work := group.barrier(async_op=async_op):
            work.wait()
        assert all(send.is_completed() for send in sends)
    else:
        work = group.barrier(async_op=True)
        await_call(group.address, "send_obj(dst=1)", "barrier")
        fails(GroupTimeoutError, work.wait, 0.1)
        assert [group.recv_obj(0), work.wait(), group.recv_obj(0)] == [LARGE, None, LARGE]


@pytest.mark.ranks(3)
def test_a_pending_receive_holds_up_no_other_call(group):
    if group.rank == 0:
        slow = group.recv_obj(1, async_op=True)
        assert group.recv_obj(2) == "quick"
        assert not slow.is_completed()
    elif group.rank == 2:
        group.send_obj("quick", 0)
    group.barrier()
    if group.rank == 0:
        assert slow.wait() == "slow"
    elif group.rank == 1:
        group.send_obj("slow", 0)


@pytest.mark.ranks(2)
def test_threads_exist_only_while_there_are_calls_for_them(group):
    group.send_obj(group.all_gather_obj(1), 1 - group.rank)
    group.recv_obj(None)
    assert not background_threads()
    if group.rank == 0:
        works = [group.recv_obj(1, async_op=True), group.barrier(async_op=True)]
        assert len(background_threads()) == 2
        group.store.set("counted", "")
        assert [work.wait() for work in works] == ["hello", None]
        eventually(lambda: not background_threads())
    else:
        group.store.wait(["counted"])
        group.send_obj("hello", 0)
        group.barrier()


@pytest.mark.ranks(2)
def test_a_wait_that_times_out_leaves_the_call_going(group):
    if group.rank == 0:
        works = [group.recv_obj(1, async_op=True), group.all_gather_obj(0, async_op=True)]
        for work in works:
            assert "goes on" in str(fails(GroupTimeoutError, work.wait, 0.01))
        group.send_obj("go", 1)
        assert [work.wait() for work in works] == ["late", [0, 1]]
    else:
        group.recv_obj(0)
        group.send_obj("late", 0)
        group.all_gather_obj(1)


@pytest.mark.ranks(2)
def test_a_receive_has_a_timeout_of_its_own_which_breaks_nothing(group):
    if group.rank == 0:
        patient, hasty = (group.recv_obj(1, timeout=t, async_op=True) for t in (30, 0.05))
        assert fails(GroupTimeoutError, hasty.wait).ranks == [1]
    group.barrier()
    if group.rank == 0:
        assert [patient.wait(), group.recv_obj(1)] == [0, 1]
    else:
        group.send_obj(0, 0)
        group.send_obj(1, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("src", [1, None])
def test_a_receive_that_is_dropped_or_given_up_hands_its_message_on(group, src):
    if group.rank:
        for n in range(4):
            group.recv_obj(0)
            group.send_obj(n, 0)
        return

    def fetch():
        group.send_obj("next", 1)
        eventually(lambda: not background_threads())

    def numbered(n):
        return n if src else (1, n)

    group.recv_obj(src, async_op=True)
    fetch()
    assert group.recv_obj(1) == 0

    work = group.recv_obj(src, async_op=True)
    fetch()
    del work
    assert group.recv_obj(None) == (1, 1)

    kept = group.recv_obj(src, async_op=True)
    fails(GroupTimeoutError, kept.wait, 0)
    fetch()
    assert group.recv_obj(src) == numbered(2)
    fetch()
    assert kept.wait() == numbered(3)


@pytest.mark.ranks(3)
async def test_no_message_is_lost_or_reordered_however_many_awaits_are_cancelled(group):
    rng = random.Random(group.rank)
    if group.rank:
        for n in range(100):
            await group.send_obj((group.rank, n), 0, async_op=True)
            await asyncio.sleep(rng.uniform(0, 0.004))
        return await group.barrier(async_op=True)

    async def receive(src):
        obj = await group.recv_obj(src, async_op=True)
        got.append(obj if src else obj[1])

    got, cancelled = [], 0
    while len(got) < 200:
        task = asyncio.create_task(receive(rng.choice((1, 2, None))))
        await asyncio.sleep(rng.choice((0, 0.001)))
        cancelled += task.cancel()
        await asyncio.wait([task])
    assert cancelled
    for rank in (1, 2):
        assert [n for src, n in got if src == rank] == list(range(100))
    await group.barrier(async_op=True)


@pytest.mark.ranks(2)
async def test_an_await_leaves_the_event_loop_running(group):
    async def prompt():
        await asyncio.sleep(0.01)
        group.send_obj("ping", 1)

    if group.rank:
        return group.send_obj(group.recv_obj(0), 0)
    assert await asyncio.gather(group.recv_obj(1, async_op=True), prompt()) == ["ping", None]


@dataclasses.dataclass
class Stranger:
    number: int


@pytest.mark.ranks(2)
def test_a_message_that_cannot_be_decoded_stays_the_next(group):
    if group.rank:
        register_type(Stranger)
        return [group.send_obj(obj, 0) for obj in (Stranger(1), "behind it")]
    first, second = (group.recv_obj(1, async_op=True) for _ in range(2))
    eventually(lambda: not background_threads())
    assert "Stranger" in str(fails(TypeError, first.wait))
    register_type(Stranger)
    assert [second.wait(), group.recv_obj(1)] == [Stranger(1), "behind it"]


@pytest.mark.ranks(2)
def test_a_result_that_cannot_be_decoded_is_raised_by_the_next_call_if_nobody_can_wait(group):
    if group.rank:
        register_type(Stranger)
        group.broadcast_obj(Stranger(1), 1)
        return group.send_obj("next", 0)
    group.broadcast_obj(None, 1, async_op=True)
    eventually(lambda: not background_threads())
    assert "Stranger" in str(fails(TypeError, group.recv_obj, 1))
    assert group.recv_obj(1) == "next"


@pytest.mark.ranks(2)
def test_a_bad_argument_is_refused_by_the_call_itself(group):
    fails(TypeError, group.send_obj, object(), 0, async_op=True)
    fails(TypeError, group.all_gather_obj, object(), async_op=True)
    fails(ValueError, group.recv_obj, 2, async_op=True)
    fails(ValueError, group.barrier, -1, async_op=True)
    assert group.all_gather_obj(group.rank, async_op=True).wait() == [0, 1]


@pytest.mark.ranks(2)
def test_a_call_keeps_its_group_open(group):
    part = group.subgroup([0, 1])
    if group.rank == 0:
        works = [part.recv_obj(1, async_op=True), part.all_gather_obj(0, async_op=True)]
        del part
        gc.collect()
    group.barrier()
    if group.rank == 0:
        assert [work.wait() for work in works] == ["still there", [0, 1]]
    else:
        part.send_obj("still there", 0)
        part.all_gather_obj(1)
    group.barrier()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("how", ["no time", "timeout, then ask"])
def test_a_receive_that_is_still_held_counts_as_given_up(group, how):
    work = group.recv_obj(0, async_op=True)
    if how == "no time":
        fails(asyncio.TimeoutError, asyncio.run, asyncio.wait_for(work, 0))
    else:
        fails(GroupTimeoutError, work.wait, 0.01)
        assert not work.is_completed()
    group.send_obj("first", 0)
    group.send_obj("second", 0)
    assert group.recv_obj(0) == "first"
    eventually(work.is_completed)
    assert work.wait() == "second"


@pytest.mark.ranks(1)
async def test_a_receive_is_not_given_up_while_one_of_its_waits_goes_on(group):
    work = group.recv_obj(0, async_op=True)
    patient = asyncio.ensure_future(work)
    for _ in range(20):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(work, 0.001)
    assert len(task_of(work)._callbacks) == 1  # those that were cancelled have left nothing
    later = group.recv_obj(0, async_op=True)
    group.send_obj("first", 0)
    group.send_obj("second", 0)
    assert await asyncio.wait_for(asyncio.gather(patient, later), 5) == ["first", "second"]
