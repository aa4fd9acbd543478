"""On a GPU, no output of a failed or mismatched call is read unawares. These use the stand-in."""

import contextlib
import gc
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from stateless_pg import (
    AbortedError,
    GroupTimeoutError,
    MismatchError,
    NcclError,
    PeerLostError,
    PyNcclCommunicator,
)
from stateless_pg._comm.backends.nccl import handover, watchdog
from stateless_pg._comm.setup import connect as starting
from stateless_pg.integrations.torch_distributed import to_process_group
from tests.support import caught, eventually, results
from tests.support.cuda_stand_in import connect
from tests.support.groups import await_call, create, expect, fails, idle, listeners, status


def fresh(group):
    return group.subgroup(range(group.world_size))


def die(group):
    group._member.lifeline._socket.shutdown(2)


def enqueue(group, **options):
    """A communicator whose device is stuck in an `all_reduce`, and that call's output."""
    comm, gpu = connect(group, noted=False, **options)
    gpu.start_kernel()
    return comm, gpu, comm.all_reduce(torch.ones(1))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("fate", ["death", "abort", "overrun"])
def test_a_reader_gets_the_error_in_place_of_the_value_and_can_shrink(group, monkeypatch, fate):
    monkeypatch.setattr(handover, "HOLD_SECONDS", 600)  # so it must be seen to wait for the device
    sub = fresh(group)
    comm, gpu, output = enqueue(sub, seconds=1.0 if fate == "overrun" else 30.0)
    if group.rank == 2 and fate != "overrun":
        gpu.stuck = False
        group.barrier()
        return die(sub) if fate == "death" else (sub.abort("enough"), sub.close())[0]
    if fate != "overrun":
        group.barrier()
    error = caught(gpu.item, output).error
    kinds = {"death": PeerLostError, "abort": AbortedError, "overrun": GroupTimeoutError}
    assert type(error) is kinds[fate] and (fate == "overrun" or error.ranks == [2])
    assert type(pickle.loads(pickle.dumps(error))) is kinds[fate]
    comm.destroy()
    survivors = sub.shrink()
    comm, _ = connect(survivors)
    assert comm.all_reduce(torch.ones(1)).item() == survivors.world_size == 2 + (fate == "overrun")
    return comm.synchronize()


@pytest.mark.parametrize("size", [2, 3])
def test_also_if_the_server_dies_with_the_peer(crowd, port, size):
    def job(rank):
        _, gpu, output = enqueue(group := create(port, rank, size))
        idle(group)
        return caught(gpu.item, output)

    host, *others = crowd.ranks(job, size)
    [rank.hear() for rank in (host, *others)]
    [rank.resume() for rank in others]
    host.kill()
    for outcome in results(others):
        expect(outcome, PeerLostError, [0])


@pytest.mark.ranks(3)
def test_a_busy_caller_gets_it_from_synchronize_and_no_rank_aborts_before(group):
    sub = fresh(group)
    comm, gpu, _ = enqueue(sub)
    gpu.stuck = group.rank < 2
    group.barrier()
    if group.rank == 2:
        die(sub)
    elif group.rank == 1:
        fails(PeerLostError, comm.synchronize)
        time.sleep(1.0)
        group.send_obj(comm.comm is not None, 0)
    else:
        assert group.recv_obj(1), "rank 1 aborted, which could have ended this rank's kernel"
        assert comm.comm is not None
        fails(PeerLostError, comm.synchronize)
    eventually(lambda: comm.comm is None)
    time.sleep(0.1)  # in which no second error comes
    group.barrier()


def note_abort(gpu):
    """Gives a list that gets the time at which this rank aborts NCCL."""
    times, end = [], gpu.end_kernels
    gpu.end_kernels = lambda: (times.append(time.monotonic()), end())
    return times


@pytest.mark.ranks(3)
@pytest.mark.parametrize("then", ["closes", "drops it"])
def test_nor_does_a_rank_that_leaves(group, monkeypatch, then):
    monkeypatch.setattr(watchdog, "RELEASE_SECONDS", 0.1)
    comm, gpu, _ = enqueue(sub := fresh(group))
    gpu.stuck, aborts, when = group.rank < 2, note_abort(gpu), None
    group.barrier()
    if group.rank == 2:
        die(sub)
    elif group.rank == 1:
        fails(PeerLostError, comm.synchronize)
        if then == "closes":
            sub.close()
        del comm, sub
        gc.collect()
        when = eventually(lambda: aborts)[0]
    else:
        with pytest.raises(PeerLostError):
            for _ in range(150):
                time.sleep(0.01)
            comm.synchronize()
        when = time.monotonic()
    told, aborted, _ = group.all_gather_obj(when)
    assert told < aborted


@pytest.mark.ranks(3)
def test_an_error_from_the_parent_is_word_enough_and_none_follows(group, monkeypatch):
    monkeypatch.setattr(handover, "HOLD_SECONDS", 0.3)
    parent = fresh(group)
    comm, gpu, _ = enqueue(sub := fresh(parent))
    gpu.stuck = group.rank < 2
    group.barrier()
    if group.rank == 2:
        return die(parent), die(sub)
    fails(PeerLostError, parent.barrier)
    survivors = parent.shrink()
    eventually(lambda: comm.comm is None)
    comm.destroy()
    return survivors.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["barrier", "shrink", "destroy", "close", "all_reduce"])
def test_any_call_of_ours_is_word_enough(group, call):
    sub = fresh(group)
    comm, gpu, output = enqueue(sub)
    gpu.stuck = group.rank == 0
    group.barrier()
    if group.rank:
        return die(sub)
    eventually(lambda: comm._backend.failure)
    if call == "shrink":
        sub.shrink()
    else:
        owner = sub if call in ("barrier", "close") else comm
        fails(PeerLostError, getattr(owner, call), *[output] * (call == "all_reduce"))
    gpu.item(output)  # once warned, it may look
    return comm.destroy()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("maker", ["this thread", "a thread that has ended", "a graph"])
def test_a_reader_that_sleeps_gets_it_in_the_end(group, monkeypatch, maker):
    monkeypatch.setattr(handover, "HOLD_SECONDS", 0.3)
    comm, gpu = connect(sub := fresh(group), noted=False)
    gpu.stuck, gpu.capturing = (group.rank == 0 and each for each in (True, maker == "a graph"))
    if maker == "a thread that has ended":
        with ThreadPoolExecutor(1) as pool:
            pool.submit(comm.all_reduce, torch.ones(1)).result()
        # This one gets the same id, and it is the first to hear.
        threading.Thread(target=caught, args=(sub.recv_obj, 0), daemon=True).start()
    else:
        comm.all_reduce(torch.ones(1))
    if maker == "a graph":  # an old failure of another group says nothing of this one
        monkeypatch.setattr(handover, "_NOTICE_SECONDS", 0.0)
        fresh(group).abort()
    with pytest.raises(PeerLostError) if group.rank == 0 else contextlib.nullcontext():
        group.barrier()
        die(sub) if group.rank else eventually(lambda: comm.comm is None)


@pytest.mark.ranks(3)
def test_a_call_queued_behind_a_failed_one_fails_for_its_own_peers(group):
    """Rank 0 would pass rank 2 the garbage of its call with rank 1."""
    first = group.subgroup([0, 1]) if group.rank < 2 else None
    second = group.subgroup([0, 2]) if group.rank != 1 else None
    made = [enqueue(each) for each in (first, second) if each]
    made[0][1].stuck = group.rank != 1
    group.barrier()
    if group.rank == 1:
        die(first)
        return
    _, gpu, output = made[0]
    error = caught(gpu.item, output).error
    assert type(error) is (AbortedError if group.rank else PeerLostError) and "died" in str(error)
    eventually(lambda: all(comm.comm is None for comm, _, _ in made))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("captured", [False, True])
def test_and_they_are_told_before_any_rank_aborts_the_first(group, captured):
    first = group.subgroup([0, 1, 3]) if group.rank != 2 else None
    second = group.subgroup([0, 2]) if group.rank in (0, 2) else None
    made, when = [connect(each, noted=False) for each in (first, second) if each], None
    aborts = note_abort(made[0][1])
    for comm, gpu in made:
        gpu.stuck, gpu.capturing = (group.rank != 3 and flag for flag in (True, captured))
        comm.all_reduce(torch.ones(1))
        gpu.capturing = False
    group.barrier()
    if group.rank == 3:
        die(first)
    elif group.rank == 2:
        when = caught(eventually, lambda: False)
        expect(when, AbortedError, [0], "came behind a failed one")
        when = when.ended
    else:
        fails(PeerLostError, made[0][0].synchronize)
        when = eventually(lambda: aborts)[0]
    *aborted, told, _ = group.all_gather_obj(when)
    assert told < min(aborted) + 0.05  # its sleep ends before the exception is seen


def ones(dtype=torch.float32, count=4):
    return torch.ones(count, dtype=dtype)


def straddle(comm, rank):
    if rank == 0:
        comm.send(ones(), 1)
    comm.all_to_all(ones(), ones())
    if rank == 1:
        comm.recv(ones(), 0)


DISAGREEMENTS = [
    (lambda c, r: c.all_reduce(ones((torch.float16, torch.bfloat16)[r])), "=float16", "bfloat16"),
    (lambda c, r: c.all_reduce(ones(), op=("sum", "max")[r]), "op=sum", "op=max"),
    (lambda c, r: c.all_reduce(ones(count=4 + r)), "count=4", "count=5"),
    (lambda c, r: c.broadcast(ones(), r), "root=0", "root=1"),
    (lambda c, r: c.broadcast(ones((torch.bool, torch.uint8)[r]), 0), "bool as uint8"),
    (lambda c, r: c.all_reduce(ones()) if r else c.broadcast(ones(), 0), "all_reduce", "broadcast"),
    (lambda c, r: c.recv(ones(torch.int32), 0) if r else c.send(ones(), 1), "int32", "float32"),
    (lambda c, r: c.gather(ones(count=8), ones(), root=r), "gather", "root=1"),
    (straddle, "after 1 of gather, scatter and all_to_all"),
]


@pytest.mark.ranks(2)
def test_synchronize_never_passes_over_calls_that_differed(group):
    for call, *words in DISAGREEMENTS:
        comm, _ = connect(fresh(group), noted=False, blind=True)

        def job(comm=comm, call=call):
            for _ in range(3000 if call is straddle else 3):  # more than fit in one report
                comm.all_reduce(ones())
            call(comm, group.rank)
            comm.all_reduce(ones())
            comm.synchronize()

        expect(caught(job), MismatchError, [0, 1], *words)


@pytest.mark.ranks(3)
def test_it_passes_over_calls_that_agree_however_they_were_made_and_whoever_else_waits(group):
    comm, _ = connect(group, noted=False, blind=True)
    for step in range(30):
        comm.all_reduce(ones(count=8)[::2] if group.rank == step % 3 else ones())
        comm.send(ones(), (group.rank + 1) % 3)
        comm.recv(ones(count=8)[::2], (group.rank - 1) % 3)
        if group.rank == 0:
            comm.synchronize()
        group.barrier()
    comm.destroy()
    group.barrier()


@pytest.mark.ranks(2)
def test_a_collective_while_another_thread_synchronizes_its_own_is_refused(group):
    comm, gpu = connect(fresh(group), noted=False, blind=True)
    if group.rank == 0:
        gpu.stuck = True
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(caught, lambda: (comm.all_reduce(ones()), comm.synchronize()))
            eventually(lambda: comm._backend.in_flight.unfinished() and comm._backend.claims)
            for outcome in (caught(comm.all_reduce, ones()), first.result()):
                expect(outcome, MismatchError, [0], "two threads")
    group.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["synchronize", "destroy"])
def test_it_waits_for_a_peer_that_has_yet_to_make_the_call_and_names_it(group, call):
    comm, _ = connect(fresh(group), seconds=0.3, noted=False, blind=True)
    if group.rank == 0:
        comm.broadcast(ones(), 0)
        expect(caught(getattr(comm, call)), GroupTimeoutError, [1])
    group.barrier()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("then", ["sleeps", "destroys"])
def test_a_rank_that_never_synchronizes_hears_of_a_mismatch_too(group, monkeypatch, then):
    monkeypatch.setattr(handover, "HOLD_SECONDS", 600)
    comm, _ = connect(group, noted=False, blind=True)
    with pytest.raises(MismatchError, match="op=max"):
        comm.all_reduce(ones(), op=("sum", "max")[group.rank])
        comm.destroy() if then == "destroys" else eventually(lambda: False)


def test_a_peer_can_still_confirm_its_calls_once_the_host_has_dropped_all(crowd, port):
    def job(rank):
        comm, _ = connect(group := create(port, rank, 2), noted=False, blind=True)
        if rank:
            eventually(lambda: group._member.lifeline.departures)
        comm.all_reduce(ones())
        return rank and comm.synchronize()

    assert results(crowd.ranks(job, 2)) == [0, None]


@pytest.mark.ranks(2)
def test_from_nccl_2_31_a_rank_that_destroys_first_waits_only_until_it_is_not_needed(group):
    comm, gpu = connect(group, version=23100)
    gpu.stuck = group.rank == 1
    comm.all_reduce(ones())
    gpu.log.clear()
    if group.rank:
        time.sleep(1.0)
        group.send_obj("finishing", 0)
        gpu.stuck = False
    else:
        comm.destroy()
        assert group.recv_obj(1, timeout=0) == "finishing"
    group.barrier()
    comm.destroy()
    assert gpu.log == ["ncclCommAbort"] and threading.active_count() == 1


@pytest.mark.ranks(2)
def test_a_window_must_be_aligned_and_is_deregistered_by_each_rank_alone(group):
    comm, _ = connect(group)
    pages = torch.zeros(3 * 4096, dtype=torch.uint8)
    aligned = pages[-pages.data_ptr() % 4096 :][:4096]
    assert "4096" in str(fails(ValueError, comm.register_comm_window, aligned[64:]))
    window = comm.register_comm_window(aligned)
    if group.rank:
        comm.deregister_comm_window(window)
    assert comm.all_reduce(ones(count=1)).item() == 2
    if group.rank == 0:
        comm.destroy()
    group.barrier()
    if group.rank:
        comm.synchronize()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("cause", ["NCCL_COMM_BLOCKING", "ROCm"])
def test_what_cannot_work_is_refused_by_name_on_every_rank(group, monkeypatch, cause):
    if group.rank and cause == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "6.4")
    elif group.rank:
        monkeypatch.setenv(cause, "1")
    assert cause in str(fails(NcclError, PyNcclCommunicator, group, "cuda:0"))
    group.barrier()


@pytest.mark.ranks(2)
def test_a_communicator_of_a_torch_group_is_protected_too(group, monkeypatch):
    def start(options, bootstrap):
        ours = bootstrap._group
        options.device, (made, _) = torch.device("cpu"), connect(ours, noted=False, blind=True)
        kept.append(made)
        return made._backend

    kept, theirs = [], to_process_group(group, "gloo")
    before = listeners()
    monkeypatch.setattr(starting, "start", start)
    comm = PyNcclCommunicator(theirs, "cuda:0")
    assert comm.group is theirs and {ip for ip, _ in listeners() - before} <= {"127.0.0.1"}
    with pytest.raises(MismatchError, match="op=max"), comm:
        comm.all_reduce(ones(), op=("sum", "max")[group.rank])
        comm.synchronize()
    eventually(lambda: listeners() == before)


def test_status_shows_work_that_is_stuck_on_the_device(crowd, port):
    def job(rank):
        comm, gpu, _ = enqueue(group := create(port, rank, 2))
        idle(group)
        gpu.stuck = False
        comm.synchronize()
        eventually(lambda: not status(port)[0]["members"][rank]["waiting"])
        group.barrier()

    ranks = crowd.ranks(job, 2)
    [rank.hear() for rank in ranks]
    await_call(port, "all_reduce")
    [rank.resume() for rank in ranks]
    results(ranks)
