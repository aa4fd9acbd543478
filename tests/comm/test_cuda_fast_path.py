"""On a GPU the extension module enqueues the usual call by itself, and keeps the same records."""

import ctypes
import sys
import threading

import pytest
import torch

from stateless_pg import GroupTimeoutError, MismatchError, PeerLostError
from stateless_pg._comm import fast_path
from tests.support import caught, eventually
from tests.support.cuda_stand_in import NativeGpu, Stream, connect, driver


def frames_of(call, *arguments):
    """The Python functions that it runs."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        call(*arguments)
    finally:
        sys.setprofile(None)
    return names


def usual_calls(comm, stream):
    one, two = torch.ones(1), torch.ones(2)
    return [
        (comm.all_reduce, one, None, "max", stream),
        (comm.all_reduce, one, torch.ones(1), "sum", stream),
        (comm.all_gather, two, one, stream),
        (comm.reduce_scatter, one, two, "sum", stream),
        (comm.reduce, None if comm.rank else two[:1], one, 0, "sum", stream),
        (comm.broadcast, two, 1, stream),
        (comm.recv, one, 0, stream) if comm.rank else (comm.send, one, 1, stream),
    ]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stream", [None, Stream(5)], ids=["current", "given"])
def test_the_usual_call_runs_no_python_beneath_the_method(group, stream):
    comm, _ = connect(group, noted=False, blind=True, gpu=NativeGpu())
    calls = usual_calls(comm, stream)
    for call, *arguments in calls:
        call(*arguments)
    assert [frames_of(*each) for each in calls] == [[each[0].__name__] for each in calls]
    comm.synchronize()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stream", [None, Stream(5)], ids=["current", "given"])
def test_it_leaves_the_records_that_the_planner_leaves(group, stream):
    def records(short):
        comm, gpu = connect(group, noted=False)
        backend, calls, lines = comm._backend, usual_calls(comm, stream), []
        backend.log._publish_some = lambda: lines.append(backend.log.unsent.popleft())
        gpu.stuck, gpu.stream = True, Stream(3)
        if not short:
            comm._fast_path = fast_path.decline
        for turn in range(2):
            for call, *arguments in calls:
                call(*arguments)
            comm._plan = comm._plan if turn or not short else None
        backend.log.publish()
        ((handle, queue),) = backend.in_flight.queues.items()
        counts, word = backend.call_counts, queue.counter.written
        times = [[line[2] for line in lines], [call[4] for call in queue.calls]]
        assert all(each == sorted(each) and each[-1] - each[0] < 30 for each in times)
        found = [
            [(facts, thread, exchanges) for facts, thread, _, exchanges in lines],
            [call[:4] for call in queue.calls],
            (handle, queue.enqueued, word.value, word.stream),
            (counts.collectives, counts.sent, counts.received),
            (backend.in_flight.current, backend.last_collective, backend.calls.value),
            sum(int(note.split()[1]) for note in gpu.log if note.startswith("keep")) > 0,
            [each.tolist() for call in calls for each in call if isinstance(each, torch.Tensor)],
        ]
        gpu.stuck = False
        return found, comm

    (short, _), (planned, _) = records(True), records(False)
    assert short == planned


@pytest.mark.ranks(2)
def test_a_given_stream_keeps_each_of_the_calls_tensors(group):
    comm, gpu = connect(group, noted=False)
    given, out, side, kept = torch.ones(2), torch.ones(2), Stream(5), []
    comm.all_reduce(given, out, stream=side)
    comm._plan = None
    gpu.keep_until_done = lambda tensors, stream: kept.append((id(*tensors), stream))
    comm.all_reduce(given, out, stream=side)
    assert kept == [(id(given), side), (id(out), side)]


@pytest.mark.ranks(2)
def test_it_declines_whatever_needs_the_planners_care(group):
    comm, gpu = connect(group, noted=False, blind=True)
    tensor, foreign = torch.ones(2), Stream(0)
    foreign.device_index = 1

    def taken(given=tensor, stream=None):
        return comm._fast_path(fast_path.ALL_REDUCE, given, given, "sum", None, stream)

    assert not taken()
    comm.all_reduce(tensor)
    assert taken() and taken(torch.ones(3)) and taken(stream=Stream(0))
    assert not any([taken(torch.ones(4)), *(taken(stream=s) for s in (Stream(9), foreign, 0))])
    for name, unusual in (("capturing", True), ("current", False)):
        setattr(gpu, name, unusual)
        assert not taken() and not taken(stream=Stream(0))
        setattr(gpu, name, not unusual)
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(taken()))
    thread.start()
    thread.join()
    assert elsewhere == [False] and taken()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "fate", ["mismatch", pytest.param("overrun", marks=pytest.mark.long), "leaver", "driver"]
)
def test_its_calls_fail_as_the_planners_do(group, fate):
    comm, gpu = connect(group.subgroup([0, 1]), noted=False, blind=True)
    tensor = torch.ones(2)
    comm.all_reduce(tensor)
    comm.synchronize()
    group.barrier()
    if fate == "mismatch":
        comm._plan = None
        error = caught(lambda: (comm.all_reduce(torch.ones(2 + group.rank)), comm.synchronize()))[0]
        assert type(error) is MismatchError and "count=3" in str(error)
    elif group.rank:
        fate == "leaver" and comm.destroy()
    elif fate == "overrun":
        comm._plan, comm._backend.seconds, gpu.stuck = None, 0.2, True
        error = caught(lambda: (comm.all_reduce(tensor), comm.synchronize())).error
        assert type(error) is GroupTimeoutError and error.ranks == [1]
    elif fate == "leaver":
        eventually(comm._backend.call_counts.leavers)
        assert type(caught(comm.all_reduce, tensor).error) is PeerLostError
    else:
        comm._plan, ctypes.c_int.in_dll(driver(), "write_result").value = None, 700
        assert "CUDA error 700" in str(caught(comm.all_reduce, tensor).error)
        assert comm._backend.failure and comm._backend.in_flight.current is None
    group.barrier()


@pytest.mark.ranks(2)
def test_a_caller_that_is_far_ahead_waits_for_the_device(group):
    comm, gpu = connect(group, noted=False)
    comm.all_reduce(tensor := torch.zeros(1))
    comm.synchronize()
    comm._plan, comm._backend.most_ahead, gpu.stuck = None, 2, True
    for _ in range(2):
        comm.all_reduce(tensor)
    threading.Timer(0.1, setattr, (gpu, "stuck", False)).start()
    comm.all_reduce(tensor)
    assert not gpu.stuck
