"""What the ranks put in their tensors, and what must come out."""

from __future__ import annotations

import torch
from torch import Tensor

from stateless_pg.cli._bench.job import Case

_PERIOD = 251
#: No input or result holds this, so an output that a call leaves alone counts as wrong.
_UNWRITTEN = 101
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Values:
    """Makes CPU tensors that differ by rank and position, yet reduce exactly in every dtype."""

    def __init__(self, case: Case, ranks: int) -> None:
        self._case = case
        self._ranks = ranks

    def given(self, rank: int, count: int, start: int = 0) -> Tensor:
        return self._tile(self._pattern(rank), count, start)

    def reduced(self, count: int, start: int = 0) -> Tensor:
        stack = torch.stack([self._pattern(rank) for rank in range(self._ranks)])
        if self._case.op == "avg":
            result = stack.double().mean(0)  # an integer type will truncate it, as NCCL does
        else:
            result = getattr(
                stack, {"max": "amax", "min": "amin"}.get(self._case.op, self._case.op)
            )(0)
        return self._tile(result, count, start)

    def unwritten(self, count: int) -> Tensor:
        return self._tile(torch.full((_PERIOD,), _UNWRITTEN), count, 0)

    def count_wrong(self, results: Tensor, expected: Tensor) -> int:
        if self._case.op == "avg" and results.is_floating_point():  # 1/n is the step that rounds
            tolerance = self._ranks * torch.finfo(results.dtype).eps
            return int((~torch.isclose(results, expected, rtol=tolerance, atol=0)).count_nonzero())
        bits = _BITS[results.dtype.itemsize]
        return int((results.view(bits) != expected.view(bits)).count_nonzero())

    def _pattern(self, rank: int) -> Tensor:
        place = torch.arange(_PERIOD)
        if self._case.op == "none":
            return (place + 7 * rank) % 97
        if self._case.op == "prod":
            return 1 + ((place + rank) % self._ranks < 4) * (place % 2)
        return ((place + rank) % self._ranks < 8) * ((place * 3 + rank) % 7)

    def _tile(self, pattern: Tensor, count: int, start: int) -> Tensor:
        return pattern.roll(-start).to(self._case.dtype).repeat(count // _PERIOD + 1)[:count]
