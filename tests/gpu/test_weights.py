import time

import pytest
import torch

from stateless_pg import AbortedError, PyNcclCommunicator
from stateless_pg.weights import recv_weights, recv_weights_into, send_weights
from tests.gpu.support import on_gpus
from tests.support import caught
from tests.support.weights import assert_same, layers, lazily, zoo

BUSY_CYCLES = 40_000_000


def _exactness(group, device):
    with PyNcclCommunicator(group, device) as comm:
        for form in (dict, lazily):
            for bucket_bytes in (None, 20000):
                for there, here in ((device, device), ("cpu", device), (device, "cpu")):
                    if comm.rank == 1:
                        send_weights(comm, form(zoo(1, there)), bucket_bytes=bucket_bytes)
                        continue
                    if comm.rank == 0:
                        got = dict(recv_weights(comm, 1))
                        assert {tensor.device for tensor in got.values()} == {device}
                    else:
                        recv_weights_into(comm, got := zoo(2, here), 1)
                    assert_same(got, zoo(1))


def test_every_kind_of_tensor_arrives_exactly_from_and_to_either_device():
    on_gpus(_exactness, 3)


def _ordering(group, device, side_stream):
    sizes = [1000, 1 << 21, 3000, 200_000, 200_000, 1 << 21, 5] * 2

    def gathered():
        scratch = torch.zeros(max(sizes), device=device)
        for index, size in enumerate(sizes):
            torch.cuda._sleep(BUSY_CYCLES)
            yield str(index), scratch[:size].fill_(index + 1)
            scratch.zero_()

    with PyNcclCommunicator(group, device) as comm:
        with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
            if comm.rank == 0:
                return send_weights(comm, gathered(), bucket_bytes=1 << 20).tensors
            target = {str(i): torch.empty(size, device=device) for i, size in enumerate(sizes)}
            torch.cuda._sleep(10 * BUSY_CYCLES)
            for tensor in target.values():
                tensor.zero_()  # still to run when the transfer begins
            recv_weights_into(comm, target)
        return [tensor.unique().tolist() for tensor in target.values()]  # from another stream


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_transfer_follows_the_work_on_the_callers_stream_and_is_done_on_return(side_stream):
    assert on_gpus(_ordering, 2, side_stream) == [14, [[index + 1] for index in range(14)]]


def _memory(group, device):
    own = {"odd": torch.ones(8192, 8192, device=device).T, "offloaded": torch.ones(1 << 26)}
    own |= {str(index): torch.ones(1 << 16, device=device) for index in range(1024)}
    with PyNcclCommunicator(group, device) as comm:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        if comm.rank == 0:
            send_weights(comm, own, bucket_bytes=8 << 20)
        else:
            recv_weights_into(comm, own)
        return torch.cuda.max_memory_allocated() - before


def test_extra_memory_is_about_two_buckets():
    assert max(on_gpus(_memory, 2)) < 20 << 20


def _idle(group, device):
    with PyNcclCommunicator(group, device) as comm:
        comm.all_reduce(torch.ones(1, device=device))
        comm.synchronize()
        comm._backend.seconds = 10.0
        if comm.rank == 0:
            time.sleep(12)
            return send_weights(comm, layers(device=device), version=3).version
        return recv_weights_into(comm, layers(device=device)).version


def test_a_receiver_outwaits_the_watchdog():
    assert on_gpus(_idle, 2) == [3, 3]


def _failure(group, device):
    def load():
        with recv_weights(comm) as weights:
            raise KeyError(next(weights)[0])

    comm = PyNcclCommunicator(group.subgroup([0, 1]), device)
    if comm.rank == 0:
        error = caught(send_weights, comm, layers(device=device), bucket_bytes=512).error
    else:
        error = caught(load).error
    group.barrier()
    comm.destroy()
    return error


def test_a_receivers_exception_reaches_the_sender():
    told, own = on_gpus(_failure, 2)
    assert type(own) is KeyError and type(told) is AbortedError
    assert told.rank == 1 and "failed at 'w0': KeyError" in told.reason
