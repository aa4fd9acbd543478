"""Times one size of one collective, and checks the result of every call that it times."""

from __future__ import annotations

from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from stateless_pg import PyNcclCommunicator, StatelessProcessGroup

# Calls are timed back to back, a burst at a time, each on a buffer of its own. So all results can
# be checked afterwards, and yet no refilling falls between two calls.
_BURST_BYTES = 1 << 20
_LONGEST_BURST = 100
_PERIOD = 251


class Settings(NamedTuple):
    numel: int
    dtype: torch.dtype
    op: str
    iterations: int | None
    warmup: int


class Row(NamedTuple):
    mean: float
    p50: float
    p99: float
    wrong: int


def measure(group: StatelessProcessGroup, comm: PyNcclCommunicator, case: Settings) -> Row:
    size = case.numel * case.dtype.itemsize
    iterations = case.iterations or max(20, min(2000, (1 << 28) // size))
    inputs = [_pattern(rank, comm.world_size, case.op) for rank in range(comm.world_size)]
    given = _tile(inputs[comm.rank], case, comm.device)
    expected = _tile(_reference(inputs, case), case, comm.device)
    burst = max(1, min(_LONGEST_BURST, _BURST_BYTES // size, iterations))
    buffers = given.repeat(burst, 1)
    rows, token = list(buffers), torch.zeros(1, device=comm.device)
    all_reduce, op, on_gpu = comm.all_reduce, case.op, comm.device.type == "cuda"

    for _ in range(case.warmup):
        all_reduce(rows[0], None, op)
    seconds: list[float] = []
    wrong = 0
    while len(seconds) < iterations:
        count = min(burst, iterations - len(seconds))
        buffers.copy_(given)
        for _ in range(2):  # the first wakes any rank that slept, the second lines them up
            all_reduce(token)
        if on_gpu:
            comm.synchronize()
        stamps = [perf_counter()]
        for row in rows[:count]:
            all_reduce(row, None, op)
            if on_gpu:
                comm.synchronize()
            stamps.append(perf_counter())
        all_reduce(token)  # nobody checks, and so takes a core, while another is being timed
        seconds += np.diff(stamps).tolist()
        wrong += _count_wrong(buffers[:count], expected, case.op, comm.world_size)
    mine = float(np.mean(seconds)), *np.percentile(seconds, (50, 99)).tolist(), wrong
    means, medians, tails, wrongs = zip(*group.all_gather_obj(mine), strict=True)
    return Row(max(means), max(medians), max(tails), sum(wrongs))


def _pattern(rank: int, ranks: int, op: str) -> torch.Tensor:
    """Differs by rank and position, yet reduces exactly in every dtype, in any order."""
    place = torch.arange(_PERIOD)
    if op == "prod":
        return 1 + ((place + rank) % ranks < 4) * (place % 2)
    return ((place + rank) % ranks < 8) * ((place * 3 + rank) % 7)


def _reference(inputs: list[torch.Tensor], case: Settings) -> torch.Tensor:
    stack = torch.stack(inputs)
    if case.op == "avg":
        return stack.double().mean(0)  # converting it to an integer type truncates, as NCCL does
    fold = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}[case.op]
    return torch.as_tensor(fold(stack, 0))  # type: ignore[operator]


def _tile(pattern: torch.Tensor, case: Settings, device: torch.device) -> torch.Tensor:
    return pattern.to(case.dtype).repeat(case.numel // _PERIOD + 1)[: case.numel].to(device)


def _count_wrong(results: torch.Tensor, expected: torch.Tensor, op: str, ranks: int) -> int:
    if op == "avg" and results.is_floating_point():  # 1/n is the one step that rounds
        tolerance = ranks * torch.finfo(results.dtype).eps
        return int((~torch.isclose(results, expected, rtol=tolerance, atol=0)).count_nonzero())
    return int((results != expected).count_nonzero())
