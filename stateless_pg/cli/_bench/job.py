"""What is to be measured, and what a measurement yields."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Case(NamedTuple):
    """One row of the table."""

    #: Elements in the larger buffer, and in one rank's equal share of it.
    numel: int
    share: int
    #: None for objects, whose elements are bytes.
    dtype: torch.dtype | None
    op: str

    @property
    def size(self) -> int:
        return self.numel * (self.dtype.itemsize if self.dtype else 1)


class Job(NamedTuple):
    operation: str
    ranks: int
    cases: list[Case]
    device: str
    backend: str | None
    graph: bool
    root: int
    iterations: int | None
    warmup: int

    def calls(self, case: Case, most: int) -> int:
        """How many to time: what was asked for, or else fewer as the size grows."""
        return self.iterations or max(20, min(most, (1 << 28) // max(1, case.size)))


class Samples(NamedTuple):
    """One rank's seconds a call, and its count of wrong values."""

    seconds: list[float]
    wrong: int
