"""The object calls, when nothing goes wrong."""

import math
import os
import random
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch

from stateless_pg import GroupTimeoutError
from tests.support import eventually, results
from tests.support.groups import create, fails, in_threads, status


def value_of(rank, size=8):
    return {"rank": rank, "data": random.Random(rank).randbytes(size), "pair": (rank, {rank})}


def use_every_collective(group, size=8):
    ranks = range(group.world_size)
    own, everyone = value_of(group.rank, size), [value_of(rank, size) for rank in ranks]
    assert group.all_gather_obj(own) == everyone
    for root in ranks:
        is_root = group.rank == root
        assert group.broadcast_obj(own, root) == everyone[root]
        assert group.gather_obj(own, root) == (everyone if is_root else None)
        shares = [(root, each) for each in everyone] if is_root else None
        assert group.scatter_obj(shares, root) == (root, own)


@pytest.mark.ranks(1, 2, 5)
def test_every_collective_gives_the_right_values_from_every_root(group):
    use_every_collective(group)


@pytest.mark.ranks(3)
def test_collectives_carry_objects_over_the_stores_largest_write(group):
    use_every_collective(group, 9 << 20)


@pytest.mark.ranks(2)
def test_every_size_around_the_stores_record_and_chunk_limits_arrives_whole(group):
    noise = random.Random(0).randbytes(4 << 20)
    for size in [limit - short for limit in (1 << 16, 1 << 21, 1 << 22) for short in range(40)]:
        assert group.all_gather_obj(noise[: size >> group.rank])[0] == noise[:size]


@pytest.mark.ranks(2)
def test_every_size_around_what_comes_with_the_answer_arrives_whole(group):
    noise = random.Random(0).randbytes(1 << 14)
    for size in [limit - short for limit in (1 << 13, 1 << 14) for short in range(40)]:
        assert group.broadcast_obj(noise[:size], 1) == noise[:size]
        assert group.all_gather_obj(noise[:size]) == [noise[:size]] * 2
        assert group.all_gather_obj(noise[: size * group.rank]) == [b"", noise[:size]]


def test_arriving_again_does_not_time_out_a_rank_that_came_in_time(port):
    def gather(rank):
        with create(port, rank, 3) as group:
            for _ in range(10):
                if rank == 2:
                    eventually(lambda: status(group.address)[0]["missing"] == [2])
                got = group.all_gather_obj(bytes(sizes[rank]), timeout=0 if rank == 2 else 30)
                assert list(map(len, got)) == sizes

    sizes = [10, 9000, 10]
    in_threads(gather, 3)


@pytest.mark.ranks(4)
def test_a_large_gather_frees_each_message_as_it_decodes_it(group):
    own = bytes(4 << 20)
    tracemalloc.start()
    assert group.all_gather_obj(own) == [own] * 4
    assert tracemalloc.get_traced_memory()[1] < 4.5 * len(own)


@pytest.mark.ranks(2)
def test_tensors_and_arrays_arrive_writable(group):
    sent = [torch.arange(50_000.0).reshape(100, 500).T, np.arange(7), torch.ones(0)]
    tensor, array, empty = group.broadcast_obj(sent if group.rank else None, 1)
    assert torch.equal(tensor.add_(1), torch.arange(1.0, 50_001).reshape(100, 500).T)
    array += 1
    assert array.tolist() == list(range(1, 8)) and empty.shape == (0,)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("call", ["barrier", "broadcast", "gather"])
def test_no_rank_leaves_a_collective_before_the_last_has_come(group, call):
    time.sleep(0.1 * (group.rank == 2))
    came = time.monotonic()
    {
        "barrier": group.barrier,
        "broadcast": lambda: group.broadcast_obj(1, 0),
        "gather": lambda: group.gather_obj(1, 0),
    }[call]()
    left = time.monotonic()
    assert left >= max(group.all_gather_obj(came))


@pytest.mark.ranks(2)
def test_send_returns_before_the_receiver_has_asked(group):
    group.send_obj(value_of(group.rank, 3 << 20), 1 - group.rank)
    group.send_obj("to myself", group.rank)
    group.barrier()
    assert group.recv_obj(1 - group.rank) == value_of(1 - group.rank, 3 << 20)
    assert group.recv_obj(group.rank) == "to myself"


@pytest.mark.ranks(2)
def test_a_receive_that_times_out_breaks_nothing_and_loses_nothing(group):
    if group.rank == 0:
        assert fails(GroupTimeoutError, group.recv_obj, 1, timeout=0.05).ranks == [1]
    group.barrier()
    if group.rank == 1:
        for number in range(200):
            group.send_obj(number, 0)
        return
    received = []
    while len(received) < 200:
        try:
            received.append(group.recv_obj(1, timeout=0))
        except GroupTimeoutError:
            continue
    assert received == list(range(200))


@pytest.mark.ranks(2)
def test_one_thread_receives_while_another_sends_and_a_third_gathers(group):
    other, count = 1 - group.rank, 300
    with ThreadPoolExecutor(2) as pool:
        received = pool.submit(lambda: [group.recv_obj(other) for _ in range(count)])
        gathered = pool.submit(lambda: [group.all_gather_obj(n) for n in range(count)])
        for number in range(count):
            group.send_obj((group.rank, number), other)
        assert received.result() == [(other, number) for number in range(count)]
        assert gathered.result() == [[number, number] for number in range(count)]


def test_ranks_may_be_threads(crowd, port):
    def rank_main(rank):
        with create(port, rank, 4) as group:
            use_every_collective(group)
            return group.rank, group.local_rank, group.world_size, group.address

    seen = crowd.start(in_threads, rank_main, 4).result()
    assert seen == [(rank, rank, 4, f"127.0.0.1:{port}") for rank in range(4)]


def test_an_idle_group_never_times_out(crowd, port):
    def job(rank):
        group = create(port, rank, 2, timeout=timedelta(seconds=1))
        time.sleep(2)
        return group.all_gather_obj(rank, timeout=math.inf)

    assert results(crowd.ranks(job, 2)) == [[0, 1]] * 2


@pytest.mark.ranks(2)
def test_members_share_a_store_that_other_groups_do_not_see(group):
    twin = group.subgroup([0, 1])
    group.store.set(f"key{group.rank}", f"value{group.rank}")
    assert group.store.get(f"key{1 - group.rank}") == f"value{1 - group.rank}".encode()
    assert not twin.store.check([f"key{1 - group.rank}"])
    group.barrier()


def test_pickle_travels_when_both_sides_allow_it(crowd, port):
    def job(rank):
        group = create(port, rank, 2, allow_pickle=True).subgroup([0, 1])
        return group.broadcast_obj((len, min)[rank], 0)

    assert results(crowd.ranks(job, 2)) == [len] * 2


def test_a_group_changes_no_global_state(crowd, port):
    def state():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        return dict(os.environ), handlers, torch.distributed.is_initialized()

    def job(rank):
        before = state()
        with create(port, rank, 2) as group:
            use_every_collective(group)
            assert state() == before

    results(crowd.ranks(job, 2))
