"""The memory that calls use, and whether two of them get in each other's way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stateless_pg._comm.plan.steps import Plan
from stateless_pg._core.tensors import span

#: Bounds NumPy's search for a shared byte, which takes a few steps for any ordinary view.
_MOST_WORK = 100_000


class Use(NamedTuple):
    start: int
    end: int
    writes: bool
    plan: Plan
    tensor: Tensor

    def shares_a_byte(self, other: Use) -> bool:
        if self.start >= other.end or other.start >= self.end:
            return False
        first, second = _outline(self.tensor), _outline(other.tensor)
        try:
            return np.shares_memory(first, second, max_work=_MOST_WORK)  # type: ignore[arg-type]
        except RuntimeError:  # NumPy's TooHardError
            return True


def uses_of(plans: Sequence[Plan]) -> Iterator[Use]:
    for plan in plans:
        for writes, given in ((False, plan.read), (True, plan.written)):
            for tensor in given:
                if size := span(tensor):
                    start = tensor.data_ptr()
                    yield Use(start, start + size, writes, plan, tensor)


class Footprint:
    def __init__(self, plans: Sequence[Plan]) -> None:
        self._uses = list(uses_of(plans))
        self._start = min((use.start for use in self._uses), default=0)
        self._end = max((use.end for use in self._uses), default=0)

    def meets(self, other: Footprint) -> bool:
        """Whether one writes a byte that the other uses."""
        if self._start >= other._end or other._start >= self._end:
            return False
        return any(
            (own.writes or theirs.writes) and own.shares_a_byte(theirs)
            for own in self._uses
            for theirs in other._uses
        )


def _outline(tensor: Tensor) -> np.ndarray:
    """An array at the same addresses. It is never read, so they may be a GPU's."""
    steps = [(n, st) for n, st in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    layout = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(size for size, _ in steps),
        "strides": tuple(stride * tensor.itemsize for _, stride in steps),
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout))
