"""The extension module's way to NCCL, with torch's real streams and CUDA's real driver."""

import pytest
import torch

from stateless_pg import PyNcclCommunicator
from tests.comm.test_cuda_fast_path import frames_of
from tests.gpu.support import on_gpus
from tests.gpu.test_streams import BUSY_CYCLES


def _frames(group, device):
    with PyNcclCommunicator(group, device) as comm:
        tensor, seen = torch.ones(2, device=device), []
        for stream in (None, torch.cuda.Stream(), torch.cuda.default_stream()):
            torch.cuda.synchronize()
            comm.all_reduce(tensor, None, "sum", stream)
            seen.append(frames_of(comm.all_reduce, tensor, None, "sum", stream))
            comm.synchronize()
        return seen, tensor.tolist()


def test_the_usual_call_runs_no_python_beneath_the_method():
    assert on_gpus(_frames, 2) == [([["all_reduce"]] * 3, [64.0] * 2)] * 2


def _behind_other_work(group, device):
    with PyNcclCommunicator(group, device) as comm:
        side, out = torch.cuda.Stream(), torch.zeros(1 << 20, device=device)
        given = torch.zeros(1 << 20, device=device)
        torch.cuda.synchronize()
        comm.all_reduce(out, stream=side)
        comm.synchronize()
        comm._plan = None
        with torch.cuda.stream(side):
            torch.cuda._sleep(BUSY_CYCLES)
            given.fill_(1)
        comm.all_reduce(given, out, stream=side)
        followed = bool(comm._backend.in_flight.unfinished())
        del given
        squatter = torch.full((1 << 20,), 100.0, device=device)
        comm.synchronize()
        return followed, side.query(), out.unique().tolist(), squatter.unique().tolist()


def test_a_call_on_a_given_stream_is_ordered_followed_and_keeps_its_input():
    assert on_gpus(_behind_other_work, 2) == [(True, True, [2.0], [100.0])] * 2


def _captured(group, device, given):
    with PyNcclCommunicator(group, device) as comm:
        tensor, side = torch.ones(2, device=device), torch.cuda.Stream()
        torch.cuda.synchronize()
        comm.all_reduce(tensor, stream=side)
        comm.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            comm.all_reduce(tensor, stream=side if given else None)
        followed = bool(comm._backend.in_flight.unfinished())
        graph.replay()
        comm.synchronize()
        del graph
        return followed, tensor.tolist()


@pytest.mark.parametrize("given", [False, True])
def test_a_captured_call_is_not_waited_for_though_its_stream_is_known(given):
    assert on_gpus(_captured, 2, given) == [(False, [4.0] * 2)] * 2
