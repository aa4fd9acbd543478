"""Times one size of a tensor operation, and checks the result of every call that it times.

Calls are timed back to back, a burst at a time, each into a buffer of its own. So all results can
be checked afterwards, and yet no refilling falls between two calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch

from stateless_pg import PyNcclCommunicator
from stateless_pg._comm import cuda
from stateless_pg.cli._bench.job import Case, Job, Samples
from stateless_pg.cli._bench.tensor_calls import TensorCalls, Work
from stateless_pg.cli._bench.values import Values

#: The most bytes and calls in a burst. A CPU's stays in its cache; a GPU's keeps its queue full.
_BURST = {"cpu": (1 << 20, 100), "cuda": (256 << 20, 20)}

Function = Callable[..., object]
Calls = Sequence[tuple[Any, ...]]
#: Makes the first so many calls of a burst, and returns the seconds of each.
Timer = Callable[[int], list[float]]


def measure(comm: PyNcclCommunicator, job: Job, case: Case) -> Samples:
    values = Values(case, comm.world_size)
    work: Work = getattr(TensorCalls(comm, case, values, job.root), job.operation)()
    before = values.unwritten(len(work.expected)) if work.before is None else work.before
    before, expected = before.to(comm.device), work.expected.to(comm.device)
    wanted = job.calls(case, 2000 if comm.backend == "shm" else 200)
    most_bytes, most_calls = _BURST[job.device]
    burst = max(1, min(most_calls, most_bytes // case.size, wanted))
    outputs, token = before.repeat(burst, 1), torch.zeros(1, device=comm.device)
    calls = [(output, *work.arguments) for output in outputs]

    # NCCL connects to its peers in the first call of a kind, which a graph cannot hold.
    for _ in range(max(job.warmup, job.graph)):
        work.function(*calls[0])
    comm.synchronize()
    seconds: list[float] = []
    wrong = 0
    clock = _by_graph if job.graph else _by_events if job.device == "cuda" else _by_host
    with clock(comm, work.function, calls) as timer:
        while len(seconds) < wanted:
            count = burst if job.graph else min(burst, wanted - len(seconds))
            outputs.copy_(before)
            for _ in range(2):  # the first wakes any rank that slept, the second lines them up
                comm.all_reduce(token)
            seconds += timer(count)
            comm.all_reduce(token)  # nobody checks, and so takes a core, while another is timed
            comm.synchronize()
            wrong += values.count_wrong(outputs[:count], expected)
    return Samples(seconds, wrong)


@contextlib.contextmanager
def _by_host(comm: PyNcclCommunicator, function: Function, calls: Calls) -> Iterator[Timer]:
    def timer(count: int) -> list[float]:
        chosen = calls[:count]
        stamps = [perf_counter()]
        for arguments in chosen:
            function(*arguments)
            stamps.append(perf_counter())
        return list(np.diff(stamps))

    yield timer


@contextlib.contextmanager
def _by_events(comm: PyNcclCommunicator, function: Function, calls: Calls) -> Iterator[Timer]:
    yield lambda count: _on_device(comm, lambda: _make(function, calls[:count]), count)


@contextlib.contextmanager
def _by_graph(comm: PyNcclCommunicator, function: Function, calls: Calls) -> Iterator[Timer]:
    with cuda.captured(lambda: _make(function, calls)) as replay:
        replay()  # the first replay also uploads the graph
        comm.synchronize()
        yield lambda count: _on_device(comm, replay, count)


def _on_device(comm: PyNcclCommunicator, enqueue: Callable[[], None], count: int) -> list[float]:
    """An event between two calls would delay the second, so each gets the burst's mean."""
    return [cuda.device_seconds(enqueue, comm.synchronize) / count] * count


def _make(function: Function, calls: Calls) -> None:
    for arguments in calls:
        function(*arguments)
