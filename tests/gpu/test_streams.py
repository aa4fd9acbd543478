import pytest
import torch

from stateless_pg import PyNcclCommunicator
from stateless_pg.testing import multi_gpu_test
from tests.gpu.support import on_gpus

BUSY_CYCLES = 400_000_000  # a fifth of a second or so


def _ordering(group, device):
    with PyNcclCommunicator(group, device) as comm:
        comm.all_reduce(torch.ones(1 << 20, device=device))
        side, seen = torch.cuda.Stream(), []
        for explicit in (False, True):
            tensor = torch.zeros(1 << 20, 2, device=device)
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(BUSY_CYCLES)
                tensor.fill_(group.rank + 1)
                if not explicit:
                    comm.all_reduce(tensor[:, 0])
            if explicit:
                comm.all_reduce(tensor[:, 0], stream=side)
            comm.synchronize()
            seen.append([tensor[:, 0].unique().tolist(), tensor[:, 1].unique().tolist()])
        return seen


def test_a_call_follows_the_work_on_its_stream():
    assert on_gpus(_ordering, 2) == [[[[3.0], [rank + 1.0]]] * 2 for rank in range(2)]


def _lifetime(group, device):
    with PyNcclCommunicator(group, device) as comm:
        side, out = torch.cuda.Stream(), torch.zeros(1 << 20, device=device)
        comm.all_reduce(out)
        given = torch.ones(1 << 20, device=device)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
        comm.all_reduce(given, out, stream=side)
        del given
        squatter = torch.full((1 << 20,), 100.0, device=device)
        comm.synchronize()
        return out.unique().tolist(), squatter.unique().tolist()


def test_an_input_may_be_dropped_while_another_stream_still_needs_it():
    assert on_gpus(_lifetime, 2) == [([2.0], [100.0])] * 2


def _graph(group, device):
    with PyNcclCommunicator(group, device) as comm:
        tensor, side = torch.ones(64, 2, device=device), torch.cuda.Stream()
        comm.all_reduce(tensor)
        comm.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(side):
            # The watchdog has this work to ask about all through the capture.
            torch.cuda._sleep(BUSY_CYCLES * 3)
            comm.all_reduce(torch.ones(1, device=device))
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            comm.all_reduce(tensor)
            group.barrier()
            with pytest.raises(ValueError, match="captured"):
                comm.synchronize()
            with pytest.raises(TimeoutError):
                group.recv_obj(1 - group.rank, timeout=0.3)
            comm.all_reduce(tensor[:, 0])
            graph.capture_end()
        seen = []
        for value in (1, 5):
            tensor.fill_(value)
            graph.replay()
            comm.synchronize()
            seen.append(tensor.unique(dim=0).tolist())
        del graph
        return seen


def test_calls_can_be_captured_in_a_graph_and_replayed():
    assert on_gpus(_graph, 2) == [[[[4.0, 2.0]], [[20.0, 10.0]]]] * 2


def _other_device(group, device):
    other = (device.index + 1) % torch.cuda.device_count()
    torch.cuda.set_device(other)
    with PyNcclCommunicator(group, device) as comm:
        tensor, side = torch.ones(4, device=device), torch.cuda.Stream(device)
        comm.all_reduce(tensor)
        comm.synchronize()
        comm.all_reduce(tensor[::2], stream=side)
        comm.synchronize()
        return tensor.tolist(), torch.cuda.current_device() == other


@multi_gpu_test(2)
def test_the_current_device_need_not_be_the_communicators_and_is_left_alone():
    assert on_gpus(_other_device, 2) == [([4.0, 2.0] * 2, True)] * 2
