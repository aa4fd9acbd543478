"""What a finished transfer reports."""

from __future__ import annotations

from dataclasses import dataclass

#: The caller's own label for a set of weights, such as a training step.
Version = int | str | None


@dataclass(frozen=True)
class Summary:
    """One finished transfer.

    `tensors` counts names. `bytes` counts the data that moved, so tied weights that were sent once
    count once.
    """

    version: Version
    tensors: int
    bytes: int
    seconds: float
