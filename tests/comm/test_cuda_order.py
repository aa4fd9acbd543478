"""The NCCL backend's own logic, on the host library, with a note-taking stand-in for the GPU."""

import threading
import time

import pytest
import torch

from stateless_pg import (
    AbortedError,
    GroupTimeoutError,
    MismatchError,
    PeerLostError,
)
from stateless_pg._core.deadline import Deadline
from tests.support import caught, eventually
from tests.support.cuda_stand_in import Stream, connect
from tests.support.groups import fails


def notes(gpu, call, *args, **kwargs):
    gpu.log.clear()
    call(*args, **kwargs)
    return list(gpu.log)


@pytest.mark.ranks(2)
def test_the_watchdog_starts_a_blocking_copy_and_ends_it_cleanly(group):
    comm, gpu = connect(group)
    assert gpu.log == [
        "adopt stateless-pg-watchdog",
        "ncclCommInitRankConfig",
        "ncclCommSplit",
        "ncclCommAbort",
    ]
    assert notes(gpu, comm.destroy) == ["ncclCommFinalize", "ncclCommDestroy"]
    assert threading.active_count() == 1


@pytest.mark.ranks(2)
def test_a_call_is_guarded_launched_and_then_marked(group):
    comm, gpu = connect(group)
    tensor, call = torch.ones(2), ["ncclAllReduce on 0", "mark on 0"]
    assert notes(gpu, comm.all_reduce, tensor) == ["adopt stateless-pg-connect", *call]
    assert notes(gpu, comm.all_reduce, tensor) == call
    gpu.current = False
    assert notes(gpu, comm.all_reduce, tensor) == ["enter device", *call, "leave device"]
    gpu.current = gpu.capturing = True
    assert notes(gpu, comm.all_reduce, tensor) == call[:1]
    assert tensor.tolist() == [16, 16]


@pytest.mark.ranks(2)
def test_a_given_stream_takes_the_staging_the_call_and_the_tensors_lifetimes(group):
    comm, gpu = connect(group)
    comm.all_reduce(torch.ones(2))
    assert notes(gpu, comm.all_reduce, torch.ones(4)[::2], stream=Stream(9)) == [
        *("enter stream 9", "ncclAllReduce on 9", "mark on 9"),
        *("enter device", "mark on 9", "leave device"),  # again, behind the copy into place
        *("keep 2 on 9", "leave stream 9"),
    ]


@pytest.mark.ranks(2)
def test_a_group_reaches_nccl_whole_at_its_end_and_on_one_stream(group):
    comm, gpu = connect(group)
    side, peer = Stream(9), 1 - group.rank
    with pytest.raises(ValueError, match="one stream"), comm.grouped():
        comm.send(torch.ones(2), peer, side)
        comm.recv(torch.ones(2), peer)
    comm.group_start()
    comm.send(torch.ones(2), peer, side)
    comm.recv(torch.ones(2), peer, side)
    assert not any("Send" in entry or "Group" in entry for entry in gpu.log)
    assert notes(gpu, comm.group_end) == [
        *("enter stream 9", "adopt stateless-pg-connect"),
        *("ncclGroupStart", "ncclSend on 9", "ncclGroupEnd", "mark on 9", "leave stream 9"),
    ]


@pytest.mark.ranks(2)
def test_synchronize_and_a_caller_far_ahead_wait_for_the_device(group):
    comm, gpu = connect(group)
    comm._backend.most_ahead = 4
    for calls, then in ((1, comm.synchronize), (4, lambda: comm.all_reduce(torch.ones(1)))):
        gpu.stuck = True
        for _ in range(calls):
            comm.all_reduce(torch.ones(1))
        threading.Timer(0.2, setattr, (gpu, "stuck", False)).start()
        then()
        assert not gpu.stuck


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("fate", "kind"),
    [("abort", AbortedError), ("death", PeerLostError), ("overrun", GroupTimeoutError)],
)
def test_the_watchdog_aborts_unfinished_work_and_the_next_call_says_why(group, fate, kind):
    sub = group.subgroup([0, 1])
    comm, gpu = connect(sub, seconds=0.5 if fate == "overrun" else 30.0)
    gpu.stuck = group.rank == 0
    comm.all_reduce(torch.ones(1))
    if fate != "overrun":
        group.barrier()  # or rank 0 could still be in that call, which would then raise
    if group.rank == 0:
        eventually(lambda: comm._backend.failure, seconds=2)  # with no call of ours to prompt it
        assert type(caught(comm.synchronize).error) is kind
        eventually(lambda: gpu.log[-2:] == ["ncclCommAbort", "leak"])
        assert type(caught(comm.all_reduce, torch.ones(1)).error) is kind
    elif fate == "abort":
        sub.abort("enough")
    elif fate == "death":
        sub._member.lifeline._socket.shutdown(2)
    group.barrier()


@pytest.mark.ranks(2)
def test_a_peer_that_destroyed_fails_only_the_calls_that_it_never_made(group):
    comm, gpu = connect(group)
    gpu.stuck = group.rank == 0
    comm.all_reduce(torch.ones(1))
    if group.rank:
        comm.destroy()
    group.barrier()
    if group.rank == 0:
        time.sleep(0.4)
        gpu.stuck = False
        comm.synchronize()
        gpu.log.clear()
        error = caught(comm.all_reduce, torch.ones(1)).error
        assert type(error) is PeerLostError and error.ranks == [1]
        assert "ncclAllReduce on 0" not in gpu.log


@pytest.mark.ranks(2)
def test_destroy_gives_up_on_work_that_never_finishes(group):
    comm, gpu = connect(group, seconds=0.5)
    gpu.stuck = True
    comm.all_reduce(torch.ones(1))
    began = time.monotonic()
    assert notes(gpu, fails, GroupTimeoutError, comm.destroy)[:1] == ["ncclCommAbort"]
    assert time.monotonic() - began < 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("call", ["collective", "message"])
def test_checks_stop_a_disagreement_before_it_reaches_nccl(group, call):
    comm, gpu = connect(group, check=True)
    assert comm.all_reduce(torch.ones(1)).item() == 2
    tensor = torch.ones(4, dtype=(torch.float16, torch.float32)[group.rank])
    gpu.log.clear()
    if call == "collective":
        error = caught(comm.all_reduce, tensor).error
    elif group.rank:
        error = caught(comm.recv, tensor, 0).error
    else:
        comm._backend.checks.compare([comm._plan.send(tensor, 1)], Deadline(5))
        error = caught(group.recv_obj, 1).error
    assert type(error) is MismatchError and "float16" in str(error) and "float32" in str(error)
    assert not any("AllReduce" in entry for entry in gpu.log)


@pytest.mark.ranks(3)
def test_work_that_finishes_after_a_peer_has_aborted_is_not_trusted(group):
    sub = group.subgroup([0, 1, 2])
    comm, gpu = connect(sub)
    if group.rank == 0:
        comm._backend._watchdog._inspect = list  # so that it is the last to notice
    gpu.stuck = group.rank < 2
    comm.all_reduce(torch.ones(1))
    group.barrier()
    if group.rank == 2:
        sub._member.lifeline._socket.shutdown(2)
    if group.rank == 1:
        fails(PeerLostError, comm.synchronize)
        eventually(lambda: gpu.log[-2:] == ["ncclCommAbort", "leak"])
    group.barrier()
    gpu.stuck = False  # as when a neighbour's aborted kernel lets this one go on
    if group.rank < 2:
        error = caught(comm.synchronize).error
        assert type(error) is PeerLostError and error.ranks == [2]


@pytest.mark.ranks(1)
def test_nor_is_work_that_finishes_after_the_server_has_died(group):
    comm, _ = connect(group)
    comm._backend._watchdog._inspect = list
    comm.all_reduce(torch.ones(1))
    group._member.lifeline._socket.shutdown(2)
    assert type(caught(comm.synchronize).error) is PeerLostError


@pytest.mark.ranks(1)
@pytest.mark.parametrize("where", ["cuda", "nccl"])
def test_a_caller_that_waits_for_the_device_sees_its_errors(group, where):
    comm, gpu = connect(group)
    comm._backend.most_ahead, gpu.stuck = 0, True
    if where == "cuda":
        gpu.fault = RuntimeError("device-side assert")
    else:
        comm._backend.handle.state = lambda: 6
    outcome = caught(comm.broadcast, torch.ones(1), 0)
    assert ("device-side" if where == "cuda" else "enqueued work failed") in str(outcome.error)


@pytest.mark.ranks(1)
def test_destroy_aborts_a_replay_that_never_finishes(group):
    comm, gpu = connect(group, seconds=0.3)
    gpu.capturing = True
    comm.broadcast(torch.ones(1), 0)
    gpu.capturing, gpu.stuck = False, True
    assert notes(gpu, fails, GroupTimeoutError, comm.destroy)[-2:] == ["ncclCommAbort", "leak"]


@pytest.mark.ranks(1, env={"NCCL_COMM_SPLIT_SHARE_RESOURCES": "1"})
def test_a_parent_that_shares_its_abort_flag_is_kept_to_the_end(group):
    comm, gpu = connect(group)
    assert "ncclCommAbort" not in gpu.log
    assert "NCCL_COMM_SPLIT_SHARE_RESOURCES" in str(fails(ValueError, comm.suspend))
    comm.broadcast(torch.ones(1), 0)
    assert notes(gpu, comm.destroy).count("ncclCommDestroy") == 2


@pytest.mark.ranks(2)
def test_the_short_way_never_uses_a_handle_that_has_been_freed(group):
    comm, gpu = connect(group, noted=False)
    backend, tensor = comm._backend, torch.ones(1)
    comm.all_reduce(tensor)
    if group.rank == 0:
        gpu.current_stream_handle = lambda: backend.handle.release(clean=True) or 0
        assert "NULL" in str(caught(comm.all_reduce, tensor).error)
    else:
        caught(group.barrier)
